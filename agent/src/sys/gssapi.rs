//! Kerberos tokens from MIT's GSSAPI library, which is opened only on a host that needs it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail};
use libloading::Library;

const LIBRARY: &str = "libgssapi_krb5.so.2";
const SPNEGO: &[u8] = b"\x2b\x06\x01\x05\x05\x02";
const HOST_BASED_SERVICE: &[u8] = b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x01\x04";
const INITIATE: c_int = 1;
/// The bits of a major status that mean failure.
const ERROR: u32 = 0xffff_0000;
const MAJOR: c_int = 1;
const MINOR: c_int = 2;

type Handle = *mut c_void;

#[repr(C)]
struct Buffer(usize, *const u8);

#[repr(C)]
struct Oid(u32, *const u8);

#[repr(C)]
struct Pair(*const c_char, *const c_char);

#[repr(C)]
struct Store(u32, *const Pair);

static GSSAPI: LazyLock<Result<Library, libloading::Error>> =
    // SAFETY: the library's initialisers have no preconditions, and it is never closed.
    LazyLock::new(|| unsafe { Library::new(LIBRARY) });

/// Calls a function whose first parameter is for its minor status, and gives both statuses.
macro_rules! call {
    ($library:expr, $name:literal $(, $argument:expr => $kind:ty)*) => {{
        let mut minor = 0;
        let function =
            $library.get::<unsafe extern "C" fn(&mut u32 $(, $kind)*) -> u32>($name.as_bytes())?;
        (function(&mut minor $(, $argument)*), minor)
    }};
}

/// Returns the SPNEGO token for `HTTP/host`, authenticating as the first principal of `keytab` or
/// else with the default credentials. It may block on a KDC.
pub fn token(host: &str, keytab: Option<&Path>) -> Result<Vec<u8>> {
    let library = GSSAPI.as_ref().map_err(|error| anyhow!("install MIT Kerberos: {error}"))?;
    let service = format!("HTTP@{host}");
    let keytab = keytab.map(|path| CString::new(path.as_os_str().as_bytes())).transpose()?;
    let pairs = keytab.as_ref().map(|keytab| {
        [
            Pair(c"client_keytab".as_ptr(), keytab.as_ptr()),
            Pair(c"ccache".as_ptr(), c"MEMORY:levee".as_ptr()),
        ]
    });
    let oid = |bytes: &'static [u8]| Oid(bytes.len() as u32, bytes.as_ptr());
    let [mut name, mut credentials, mut context]: [Handle; 3] = [null_mut(); 3];
    let mut output = Buffer(0, null());
    // SAFETY: the signatures are those of RFC 2744 and `gssapi_ext.h`. Each pointer is null where
    // that is allowed, or comes from a value that outlives the call. Each result is released once.
    unsafe {
        let mut status = call!(library, "gss_import_name",
            &Buffer(service.len(), service.as_ptr()) => &Buffer, &oid(HOST_BASED_SERVICE) => &Oid,
            &mut name => &mut Handle);
        if let Some(pairs) = pairs.as_ref().filter(|_| status.0 & ERROR == 0) {
            status = call!(library, "gss_acquire_cred_from",
                null_mut() => Handle, 0 => u32, null_mut() => Handle, INITIATE => c_int,
                &Store(pairs.len() as u32, pairs.as_ptr()) => &Store, &mut credentials => &mut Handle,
                null_mut() => Handle, null_mut() => Handle);
        }
        if status.0 & ERROR == 0 {
            status = call!(library, "gss_init_sec_context",
                credentials => Handle, &mut context => &mut Handle, name => Handle, &oid(SPNEGO) => &Oid,
                0 => u32, 0 => u32, null_mut() => Handle, null_mut() => Handle, null_mut() => Handle,
                &mut output => &mut Buffer, null_mut() => Handle, null_mut() => Handle);
        }
        let mut why = Buffer(0, null());
        if status.0 & ERROR != 0 {
            let (code, kind) = if status.1 == 0 { (status.0, MAJOR) } else { (status.1, MINOR) };
            call!(library, "gss_display_status",
                code => u32, kind => c_int, null_mut() => Handle, &mut 0 => &mut u32, &mut why => &mut Buffer);
        }
        let [token, message] = [&output, &why].map(|it| match it.0 {
            0 => Vec::new(),
            length => std::slice::from_raw_parts(it.1, length).to_vec(),
        });
        for buffer in [&mut output, &mut why] {
            call!(library, "gss_release_buffer", buffer => &mut Buffer);
        }
        call!(library, "gss_delete_sec_context", &mut context => &mut Handle, null_mut() => Handle);
        call!(library, "gss_release_cred", &mut credentials => &mut Handle);
        call!(library, "gss_release_name", &mut name => &mut Handle);
        if status.0 & ERROR != 0 {
            bail!("no Kerberos ticket for HTTP/{host}: {}", String::from_utf8_lossy(&message));
        }
        Ok(token)
    }
}
