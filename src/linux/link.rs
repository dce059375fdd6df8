//! Network links, by name.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::checked;

/// The Ethernet address of a link in the namespace that `socket` was opened in.
pub fn hardware_address(socket: impl AsFd, name: &str) -> io::Result<[u8; 6]> {
    let mut request = request_about(name);
    // SAFETY: SIOCGIFHWADDR reads and writes one `ifreq`, which outlives the call.
    checked(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCGIFHWADDR as _, &mut request) }.into())?;
    // SAFETY: the whole union is initialized, and any bytes are a valid `sockaddr`.
    let address = unsafe { request.ifr_ifru.ifru_hwaddr }.sa_data;
    Ok(std::array::from_fn(|index| address[index] as u8))
}

/// Brings `lo` up in the calling thread's network namespace.
pub fn bring_up_loopback() -> io::Result<()> {
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut request = request_about("lo");
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK) as _;
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, which outlives the call.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) }.into())?;
    Ok(())
}

fn request_about(name: &str) -> libc::ifreq {
    // SAFETY: `ifreq` is plain data, for which all zeroes is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)).for_each(|(place, byte)| *place = byte as _);
    request
}
