//! The lab's registry as if it were 50 ms away. A relay needs no kernel module, unlike netem.

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use hull::error::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

pub const HOST: &str = "127.0.0.1:5001";
const REGISTRY: &str = "127.0.0.1:5000";
const ONE_WAY: Duration = Duration::from_millis(25);
/// What one connection may have under way, near what Linux's default buffers allow.
const WINDOW: usize = 2 << 20;

pub async fn serve() -> Result<()> {
    let listener = TcpListener::bind(HOST).await.context(|| format!("listen on {HOST}"))?;
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client));
        }
    });
    Ok(())
}

async fn relay(client: TcpStream) -> io::Result<()> {
    // TCP's own handshake.
    sleep(2 * ONE_WAY).await;
    let server = TcpStream::connect(REGISTRY).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
    tokio::try_join!(delay(from_client, to_server), delay(from_server, to_client)).map(drop)
}

async fn delay(mut source: OwnedReadHalf, mut sink: OwnedWriteHalf) -> io::Result<()> {
    let window = &Semaphore::new(WINDOW);
    let (sender, mut under_way) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = BytesMut::with_capacity(WINDOW / 8);
        while source.read_buf(&mut buffer).await? > 0 {
            let room = window.acquire_many(buffer.len().min(WINDOW) as u32).await;
            drop(sender.send((Instant::now() + ONE_WAY, buffer.split(), room)));
            buffer.reserve(WINDOW / 8);
        }
        Ok(())
    };
    let write = async {
        while let Some((arrival, bytes, _room)) = under_way.recv().await {
            sleep_until(arrival).await;
            sink.write_all(&bytes).await?;
        }
        sink.shutdown().await
    };
    tokio::try_join!(read, write).map(drop)
}
