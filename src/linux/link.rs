//! What the kernel knows of a network link.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use super::checked;

/// The Ethernet address of a link in the namespace that `socket` was opened in.
pub fn hardware_address(socket: impl AsFd, name: &str) -> io::Result<[u8; 6]> {
    // SAFETY: `ifreq` is plain data, for which all zeroes is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)).for_each(|(place, byte)| *place = byte as _);
    // SAFETY: SIOCGIFHWADDR reads and writes one `ifreq`, which outlives the call.
    checked(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCGIFHWADDR as _, &mut request) }.into())?;
    // SAFETY: the whole union is initialized, and any bytes are a valid `sockaddr`.
    let address = unsafe { request.ifr_ifru.ifru_hwaddr }.sa_data;
    Ok(std::array::from_fn(|index| address[index] as u8))
}
