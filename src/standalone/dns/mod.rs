//! The pods' name server: Services by name, and everything else from the host's resolvers.

mod zone;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::CNAME;
use hickory_proto::rr::{Name, RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::node::{self, CLUSTER_DOMAIN};
use super::store::Store;
use crate::error::{Context, Result};
use crate::network::Ranges;

const PORT: u16 = 53;
const TTL: u32 = 5;
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Of datagrams in hand, and of open connections. Beyond it they are dropped, and clients retry.
const MAX_IN_FLIGHT: usize = 256;
const MAX_DATAGRAM: usize = 4096;
const MAX_ALIASES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
    Udp,
    Tcp,
}

struct Server {
    store: Arc<Store>,
    ranges: Ranges,
}

/// Starts serving on the bridge's address.
pub async fn start(store: Arc<Store>, ranges: Ranges) -> Result<()> {
    let address = (ranges.gateway(), PORT);
    let bound = tokio::try_join!(UdpSocket::bind(address), TcpListener::bind(address));
    let (socket, listener) = bound.context(|| format!("serve DNS on {}:{PORT}", address.0))?;
    let server = Arc::new(Server { store, ranges });
    tokio::spawn(server.clone().serve_datagrams(Arc::new(socket)));
    tokio::spawn(server.serve_connections(listener));
    Ok(())
}

impl Server {
    fn is_pod(&self, client: SocketAddr) -> bool {
        matches!(client.ip(), IpAddr::V4(address) if self.ranges.pods().contains(&address))
    }

    async fn serve_datagrams(self: Arc<Self>, socket: Arc<UdpSocket>) {
        let (slots, mut buffer) = (Arc::new(Semaphore::new(MAX_IN_FLIGHT)), vec![0; MAX_DATAGRAM]);
        loop {
            let Ok((length, client)) = socket.recv_from(&mut buffer).await else { continue };
            let Some(slot) = slots.clone().try_acquire_owned().ok().filter(|_| self.is_pod(client)) else { continue };
            let (server, socket, request) = (self.clone(), socket.clone(), buffer[..length].to_vec());
            tokio::spawn(async move {
                if let Some(response) = server.respond(&request, Transport::Udp).await {
                    let _ = socket.send_to(&response, client).await;
                }
                drop(slot);
            });
        }
    }

    async fn serve_connections(self: Arc<Self>, listener: TcpListener) {
        let slots = Arc::new(Semaphore::new(MAX_IN_FLIGHT));
        loop {
            let Ok((mut stream, client)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Some(slot) = slots.clone().try_acquire_owned().ok().filter(|_| self.is_pod(client)) else { continue };
            let server = self.clone();
            tokio::spawn(async move {
                while let Ok(Some(())) = timeout(IDLE_TIMEOUT, server.serve_one(&mut stream)).await {}
                drop(slot);
            });
        }
    }

    async fn serve_one(&self, stream: &mut TcpStream) -> Option<()> {
        let response = self.respond(&read_framed(stream).await.ok()?, Transport::Tcp).await?;
        write_framed(stream, &response).await.ok()
    }

    async fn respond(&self, bytes: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let request =
            Message::from_vec(bytes).ok().filter(|request| request.metadata.message_type == MessageType::Query)?;
        let query = request.queries.first().filter(|_| request.metadata.op_code == OpCode::Query)?;
        let mut response = Message::response(request.metadata.id, OpCode::Query);
        response.add_query(query.clone());
        response.metadata.recursion_desired = request.metadata.recursion_desired;
        response.metadata.recursion_available = true;
        if self.is_ours(&query.name) {
            response.metadata.authoritative = true;
            response.metadata.response_code = self.resolve(query, &mut response.answers).await;
        } else if let Some(answer) = forward(bytes, transport).await {
            return Some(answer);
        } else {
            response.metadata.response_code = ResponseCode::ServFail;
        }
        let whole = response.to_vec().ok()?;
        let fits = transport == Transport::Tcp || whole.len() <= request.max_payload().into();
        if fits { Some(whole) } else { response.truncate().to_vec().ok() }
    }

    fn is_ours(&self, name: &Name) -> bool {
        lower(name).ends_with(&format!(".{CLUSTER_DOMAIN}.")) || self.reversed(name).is_some()
    }

    fn reversed(&self, name: &Name) -> Option<Ipv4Addr> {
        let address = lower(name).strip_suffix(".in-addr.arpa.")?.parse::<Ipv4Addr>().ok()?;
        Some(Ipv4Addr::from_bits(address.to_bits().swap_bytes()))
            .filter(|address| self.ranges.whole().contains(address))
    }

    /// Answers for one of our names, following an ExternalName wherever it leads.
    async fn resolve(&self, query: &Query, answers: &mut Vec<Record>) -> ResponseCode {
        let mut name = query.name.clone();
        for _ in 0..MAX_ALIASES {
            if !self.is_ours(&name) {
                let mut request = Message::query();
                request.add_query(Query::query(name, query.query_type)).metadata.recursion_desired = true;
                let response = forward(&request.to_vec().unwrap_or_default(), Transport::Udp).await;
                answers.extend(
                    response
                        .and_then(|bytes| Message::from_vec(&bytes).ok())
                        .into_iter()
                        .flat_map(|found| found.answers),
                );
                return ResponseCode::NoError;
            }
            let found = self.store.read(|objects| match self.reversed(&name) {
                Some(address) => zone::pointers(objects, address),
                None => zone::records(objects, &lower(&name)),
            });
            let Some(found) = found else { return ResponseCode::NXDomain };
            let wanted =
                found.iter().filter(|data| [query.query_type, RecordType::CNAME].contains(&data.record_type()));
            answers.extend(wanted.map(|data| Record::from_rdata(name.clone(), TTL, data.clone())));
            match found.first() {
                Some(RData::CNAME(CNAME(target))) if query.query_type != RecordType::CNAME => name = target.clone(),
                _ => return ResponseCode::NoError,
            }
        }
        ResponseCode::ServFail
    }
}

fn lower(name: &Name) -> String {
    name.to_ascii().to_lowercase()
}

/// Passes a request, unchanged, to each of the host's resolvers until one answers.
async fn forward(request: &[u8], transport: Transport) -> Option<Vec<u8>> {
    for server in node::resolver().servers.iter().filter_map(|server| server.parse::<IpAddr>().ok()) {
        if let Ok(Ok(response)) = timeout(UPSTREAM_TIMEOUT, exchange(server, request, transport)).await {
            return Some(response);
        }
    }
    None
}

async fn exchange(server: IpAddr, request: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    if transport == Transport::Tcp {
        let mut stream = TcpStream::connect((server, PORT)).await?;
        write_framed(&mut stream, request).await?;
        return read_framed(&mut stream).await;
    }
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect((server, PORT)).await?;
    socket.send(request).await?;
    let mut response = vec![0; MAX_DATAGRAM];
    let length = socket.recv(&mut response).await?;
    response.truncate(length);
    Ok(response)
}

async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
