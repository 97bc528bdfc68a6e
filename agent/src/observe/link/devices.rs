//! Network devices, and how they are stacked on each other.
//!
//! A node has a device and some routes for each container, and a bridge is stacked on all of those
//! devices. So each device is read only once, however often it is asked about.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The most devices that are followed down a stack, such as a VLAN on a bridge on a bond.
const MAX_STACK: u32 = 4;

/// The devices in a directory such as `/sys/class/net`, each as it was when it was first asked about.
pub(super) struct Devices {
    dir: PathBuf,
    seen: RefCell<HashMap<String, Arc<Device>>>,
}

#[derive(Default)]
struct Device {
    /// The devices that this one is directly stacked on.
    lower: Vec<String>,
    kind: Option<u16>,
    is_hardware: bool,
    is_bond: bool,
}

impl Devices {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), seen: RefCell::default() }
    }

    /// Returns the device's `ARPHRD_` number, or `None` if there is no such device.
    pub fn kind(&self, name: &str) -> Option<u16> {
        self.get(name).kind
    }

    /// Returns the card or the bond that carries a VLAN or a bridge, and any other device as it is.
    /// Only that has the true speed, and counts the traffic of other VLANs and of virtual machines.
    pub fn carrier(&self, mut name: String) -> String {
        for _ in 0..MAX_STACK {
            let device = self.get(&name);
            let carriers = Vec::from_iter(device.lower.iter().filter(|it| self.has_hardware(it)));
            match carriers[..] {
                [only] if !device.is_bond && !device.is_hardware => name.clone_from(only),
                _ => break,
            }
        }
        name
    }

    /// Whether the device is a physical card, or is stacked on one.
    pub fn has_hardware(&self, name: &str) -> bool {
        self.any_in_stack(name, MAX_STACK, &|_, device| device.is_hardware)
    }

    /// Whether the device is `base`, or is stacked on it.
    pub fn rests_on(&self, name: &str, base: &str) -> bool {
        self.any_in_stack(name, MAX_STACK, &|name, _| name == base)
    }

    fn any_in_stack(&self, name: &str, levels: u32, test: &dyn Fn(&str, &Device) -> bool) -> bool {
        let device = self.get(name);
        let passes = |lower: &String| levels > 0 && self.any_in_stack(lower, levels - 1, test);
        test(name, &device) || device.lower.iter().any(passes)
    }

    fn get(&self, name: &str) -> Arc<Device> {
        let read = || Arc::new(Device::read(&self.dir.join(name)));
        self.seen.borrow_mut().entry(name.into()).or_insert_with(read).clone()
    }
}

impl Device {
    fn read(dir: &Path) -> Self {
        let kind = fs::read_to_string(dir.join("type")).ok().and_then(|it| it.trim().parse().ok());
        let mut device = Self { kind, ..Self::default() };
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            match entry.file_name().to_str().unwrap_or_default() {
                "device" => device.is_hardware = true,
                "bonding" => device.is_bond = true,
                name => device.lower.extend(name.strip_prefix("lower_").map(Into::into)),
            }
        }
        device
    }
}
