//! A blocking route-netlink client. The kernel does each request inside `send`, so waiting
//! asynchronously would gain nothing.

use std::io;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute, LinkMessage};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage};
use rtnetlink::sys::{Socket, protocols::NETLINK_ROUTE};
use rtnetlink::{AddressMessageBuilder, LinkUnspec, RouteMessageBuilder};
use rustix::net::netdevice;

use crate::linux::link;

/// An IPv4 route of any table.
pub struct Route {
    pub destination: Ipv4Net,
    pub link: Option<u32>,
}

/// Acts on the network namespace that it was opened in.
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Ok(Self(Socket::new(NETLINK_ROUTE)?))
    }

    pub fn index_of(&self, name: &str) -> io::Result<u32> {
        Ok(netdevice::name_to_index(&self.0, name)?)
    }

    pub fn name_of(&self, index: u32) -> io::Result<String> {
        Ok(netdevice::index_to_name(&self.0, index)?)
    }

    pub fn hardware_address_of(&self, name: &str) -> io::Result<[u8; 6]> {
        link::hardware_address(&self.0, name)
    }

    pub fn add_link(&self, link: LinkMessage) -> io::Result<()> {
        self.change(Message::NewLink(link), NLM_F_CREATE | NLM_F_EXCL)
    }

    pub fn change_link(&self, link: LinkMessage) -> io::Result<()> {
        self.change(Message::NewLink(link), 0)
    }

    pub fn delete_link(&self, index: u32) -> io::Result<()> {
        self.change(Message::DelLink(LinkUnspec::new_with_index(index).build()), 0)
    }

    /// Keeps a link from taking an IPv6 link-local address. Otherwise each new pod floods all the
    /// others with solicitations. Call it before the link has a carrier.
    pub fn silence_ipv6(&self, index: u32) -> io::Result<()> {
        let mode = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let link = LinkUnspec::new_with_index(index).append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![mode]));
        match self.change_link(link.build()) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => Ok(()),
            other => other,
        }
    }

    pub fn set_address(&self, index: u32, address: Ipv4Net) -> io::Result<()> {
        let message =
            AddressMessageBuilder::<Ipv4Addr>::new().index(index).address(address.addr(), address.prefix_len());
        self.change(Message::NewAddress(message.build()), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub fn set_route(&self, route: RouteMessage) -> io::Result<()> {
        self.change(Message::NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub fn routes(&self) -> io::Result<Vec<Route>> {
        let answers = self.request(Message::GetRoute(RouteMessageBuilder::<Ipv4Addr>::new().build()), NLM_F_DUMP)?;
        let read = |answer| {
            let Message::NewRoute(route) = answer else { return None };
            let (mut address, mut link) = (Ipv4Addr::UNSPECIFIED, None);
            for attribute in route.attributes {
                match attribute {
                    RouteAttribute::Destination(RouteAddress::Inet(destination)) => address = destination,
                    RouteAttribute::Oif(index) => link = Some(index),
                    _ => {}
                }
            }
            Some(Route { destination: Ipv4Net::new(address, route.header.destination_prefix_length).ok()?, link })
        };
        Ok(answers.into_iter().filter_map(read).collect())
    }

    fn change(&self, message: Message, flags: u16) -> io::Result<()> {
        self.request(message, flags | NLM_F_ACK).map(drop)
    }

    fn request(&self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = flags | NLM_F_REQUEST;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;
        let mut answers = Vec::new();
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                let answer = NetlinkMessage::<Message>::deserialize(rest).map_err(io::Error::other)?;
                rest = rest.get((answer.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
                match answer.payload {
                    NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(answers),
                    NetlinkPayload::InnerMessage(inner) => answers.push(inner),
                    _ => {}
                }
            }
        }
    }
}
