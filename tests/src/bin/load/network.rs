//! The network tasks, and the server at their other end. A connection's first byte says what it is for.

use std::io::{self, Read, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use levee_tests::NETWORK_BLOCK;

use crate::background::{Background, Round};

const ASK: u8 = b'a';
const UPLOAD: u8 = b'u';
const DOWNLOAD: u8 = b'd';
const REQUEST: usize = 200;
const DATAGRAM: usize = 1024;

fn connect(server: SocketAddr, purpose: u8) -> Result<TcpStream> {
    let mut stream = TcpStream::connect(server)?;
    stream.set_nodelay(purpose == ASK)?;
    stream.write_all(&[purpose])?;
    Ok(stream)
}

pub fn ask(server: SocketAddr) -> Result<Round> {
    let (mut stream, mut message) = (connect(server, ASK)?, [0; REQUEST]);
    Ok(Box::new(move || {
        Ok(stream.write_all(&message).and_then(|()| stream.read_exact(&mut message))?)
    }))
}

pub fn upload(server: SocketAddr) -> Result<Round> {
    let mut stream = connect(server, UPLOAD)?;
    Ok(Box::new(move || Ok(stream.write_all(&[0; NETWORK_BLOCK])?)))
}

pub fn download(server: SocketAddr) -> Result<Round> {
    let mut stream = connect(server, DOWNLOAD)?;
    Ok(Box::new(move || Ok(stream.read_exact(&mut [0; NETWORK_BLOCK])?)))
}

pub fn datagrams(server: SocketAddr) -> Result<Round> {
    let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?;
    Ok(Box::new(move || {
        let send = |_| socket.send_to(&[0; DATAGRAM], server).map(drop);
        Ok((0..NETWORK_BLOCK / DATAGRAM).try_for_each(send)?)
    }))
}

/// Listens on every address of the process's network namespace, which is a guest's.
pub fn serve(port: u16, counts: Background) -> Result<()> {
    let address = (Ipv6Addr::UNSPECIFIED, port);
    let (listener, socket, of_datagrams) =
        (TcpListener::bind(address)?, UdpSocket::bind(address)?, counts.clone());
    thread::spawn(move || {
        while (0..NETWORK_BLOCK / DATAGRAM).all(|_| socket.recv(&mut [0; DATAGRAM]).is_ok()) {
            of_datagrams.rounds().push(Duration::ZERO);
        }
    });
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let counts = counts.clone();
            thread::spawn(move || answer(stream, &counts));
        }
    });
    Ok(())
}

/// Ends with an error when the client goes.
fn answer(mut stream: TcpStream, counts: &Background) -> io::Result<()> {
    let (mut purpose, mut block) = ([0], [0; NETWORK_BLOCK]);
    stream.read_exact(&mut purpose)?;
    stream.set_nodelay(purpose == [ASK])?;
    loop {
        match purpose {
            [ASK] => stream
                .read_exact(&mut block[..REQUEST])
                .and_then(|()| stream.write_all(&block[..REQUEST]))?,
            [UPLOAD] => {
                stream.read_exact(&mut block).map(|()| counts.rounds().push(Duration::ZERO))?
            }
            _ => stream.write_all(&block)?,
        }
    }
}
