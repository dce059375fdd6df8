//! Exec, attach and port-forward, over both transports.

pub mod client;

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{SinkExt, StreamExt};
use hull::proto::v1;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio_tungstenite::tungstenite::Message;
use tonic::{Code, Status};

use self::client::*;
use crate::support::*;

pub const PLAIN: &[u32] = &[ERROR, STDIN, STDOUT, STDERR];
const TERMINAL: &[u32] = &[ERROR, STDIN, STDOUT, RESIZE];

pub async fn sleeper(node: &Node) -> Container<'_> {
    node.pod(PodSpec::on_host_network("streams")).await.start(ContainerSpec::sleeper("app")).await
}

pub async fn exec_url(container: &Container<'_>, channels: &[u32], script: &str) -> Result<String, Status> {
    let [stdin, stdout, stderr, tty] = [STDIN, STDOUT, STDERR, RESIZE].map(|channel| channels.contains(&channel));
    let cmd = ["sh", "-c", script].map(Into::into).into();
    let request = v1::ExecRequest { container_id: container.id.clone(), cmd, stdin, stdout, stderr, tty };
    Ok(container.node.cri().exec(request).await?.into_inner().url)
}

async fn exec(container: &Container<'_>, transport: Transport, channels: &[u32], script: &str) -> Client {
    Client::command(&exec_url(container, channels, script).await.unwrap(), transport, channels).await
}

async fn forward_url(pod: &Pod<'_>, port: Vec<i32>) -> String {
    pod.node
        .cri()
        .port_forward(v1::PortForwardRequest { pod_sandbox_id: pod.id.clone(), port })
        .await
        .unwrap()
        .into_inner()
        .url
}

#[test]
fn exec_passes_on_end_of_input_both_outputs_and_the_exit_code() {
    on_node(async |node| {
        let container = sleeper(node).await;
        for transport in TRANSPORTS {
            let client = exec(&container, transport, PLAIN, "wc -c; echo oops >&2; exit 7").await;
            for _ in 0..10 {
                client.send(STDIN, vec![0; 100_000]).await;
            }
            client.tell(Event::End(STDIN)).await;
            let ending = client.finish().await;
            assert_eq!((&ending.stdout[..], &ending.stderr[..]), (&b"1000000\n"[..], &b"oops\n"[..]));
            assert_eq!(ending.status["reason"], "NonZeroExitCode");
            assert_eq!(
                ending.status["details"]["causes"][0],
                serde_json::json!({"reason": "ExitCode", "message": "7"})
            );

            let ending = exec(&container, transport, &[ERROR, STDOUT], "sleep 999 & echo left").await.finish().await;
            assert_eq!((&ending.stdout[..], &ending.status["status"]), (&b"left\n"[..], &"Success".into()));
        }
    });
}

#[test]
fn a_terminal_follows_the_clients_size() {
    on_node(async |node| {
        let container = sleeper(node).await;
        for transport in TRANSPORTS {
            let script = "for size in '24 80' '50 132'; do until [ \"$(stty size)\" = \"$size\" ]; do sleep 0.02; done; echo is $size; done; read line";
            let mut client = exec(&container, transport, TERMINAL, &format!("exec 2>/dev/null; {script}")).await;
            client.send(RESIZE, r#"{"Width":1,"Height":1}{"Width":80,"Height":24} {"Wid"#).await;
            client.read(STDOUT, Some("is 24 80\r\n")).await;
            client.send(RESIZE, r#"th":132,"Height":50}"#).await;
            client.read(STDOUT, Some("is 50 132")).await;
            client.send(STDIN, "\r").await;
            assert_eq!(client.finish().await.status["status"], "Success");
        }
    });
}

#[test]
fn input_sent_just_before_hanging_up_still_arrives() {
    on_node(async |node| {
        let container = sleeper(node).await;
        let mut socket =
            websocket(&exec_url(&container, PLAIN, "wc -c >/tmp/count").await.unwrap(), "v4.channel.k8s.io").await;
        socket.feed(Message::binary(vec![0; 1001])).await.unwrap();
        socket.close(None).await.unwrap();
        until("the input is counted", async || container.exec("cat /tmp/count || true").await == "1000").await;
    });
}

#[test]
fn hanging_up_ends_an_exec() {
    on_node(async |node| {
        let container = sleeper(node).await;
        for transport in TRANSPORTS {
            let mut client = exec(&container, transport, PLAIN, "echo $$; exec sleep 999").await;
            let pid = client.read(STDOUT, Some("\n")).await;
            drop(client);
            let probe = format!("[ -e /proc/{} ]", pid.trim());
            until("the exec is gone", async || container.try_exec(&probe, 0).await.unwrap().exit_code == 1).await;
        }
    });
}

#[test]
fn attach_can_be_left_and_its_input_can_end_the_container() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("attach")).await;
        let attach = async |container: &Container<'_>, transport| {
            let request = v1::AttachRequest {
                container_id: container.id.clone(),
                stdin: true,
                stdout: true,
                stderr: true,
                tty: false,
            };
            Client::command(&node.cri().attach(request).await.unwrap().into_inner().url, transport, PLAIN).await
        };
        let lasting = pod.start(ContainerSpec::script("lasting", "cat").with(|config| config.stdin = true)).await;
        for (number, transport) in TRANSPORTS.into_iter().enumerate() {
            let mut client = attach(&lasting, transport).await;
            client.send(STDIN, format!("visit {number}\n")).await;
            client.read(STDOUT, Some(&format!("visit {number}\n"))).await;

            let spec = ContainerSpec::script(&format!("once-{number}"), "wc -c");
            let once = pod.start(spec.with(|config| (config.stdin, config.stdin_once) = (true, true))).await;
            let client = attach(&once, transport).await;
            client.send(STDIN, "four").await;
            client.tell(Event::End(STDIN)).await;
            assert_eq!(client.finish().await.stdout, b"4\n");
            assert_eq!(once.ending().await.0, 0);
        }
        assert_eq!(lasting.status().await.state(), v1::ContainerState::ContainerRunning);
    });
}

#[test]
fn a_token_works_once_and_bad_requests_are_refused() {
    on_node(async |node| {
        let container = sleeper(node).await;
        let url = exec_url(&container, PLAIN, "echo once >>/tmp/runs").await.unwrap();
        assert!(url.starts_with("http://127.0.0.1:"), "{url}");
        let answer = async |url: &str, protocol| ask_for_spdy(url, protocol).await.1;
        assert_contains(&answer(&format!("{url}0"), "v4.channel.k8s.io").await, "404");
        Client::command(&url, Transport::Spdy, PLAIN).await.finish().await;
        assert_contains(&answer(&url, "v4.channel.k8s.io").await, "404");
        assert_contains(
            &answer(&exec_url(&container, PLAIN, "echo twice >>/tmp/runs").await.unwrap(), "v9.unknown").await,
            "400",
        );
        assert_eq!(container.exec("cat /tmp/runs").await, "once");

        refused(exec_url(&container, &[], "true").await, Code::InvalidArgument);
        refused(exec_url(&container, &[STDOUT, STDERR, RESIZE], "true").await, Code::InvalidArgument);

        let url = exec_url(&container, PLAIN, "true").await.unwrap();
        container.stop(0).await;
        assert_eq!(
            Client::command(&url, Transport::Spdy, PLAIN).await.finish().await.status["reason"],
            "InternalError"
        );
    });
}

/// Echoes on the node's loopback, and resets a connection that says `reset`.
async fn echo_server() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut buffer = [0; 4096];
                while let Ok(count @ 1..) = socket.read(&mut buffer).await {
                    if buffer[..count] == *b"reset" {
                        return rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
                    }
                    socket.write_all(&buffer[..count]).await.unwrap();
                }
                drop(socket.write_all(b"bye").await);
            });
        }
    });
    port
}

#[test]
fn a_port_forward_outlives_its_broken_connections() {
    on_node(async |node| {
        let (pod, port) = (node.pod(PodSpec::on_host_network("forward")).await, echo_server().await);
        for transport in TRANSPORTS {
            let mut client = Client::port_forward(&forward_url(&pod, Vec::new()).await, transport).await;
            for channel in [0, 2, 4] {
                client.dial(channel, port).await;
                // kubectl ends the whole port-forward at any message here.
                assert_eq!(client.read(channel + 1, None).await, "");
            }
            client.send(2, "reset").await;
            assert_eq!(client.read(2, None).await, "");
            client.tell(Event::Reset(4)).await;
            client.dial(6, 1).await;
            assert_contains(&client.read(7, None).await, "refused");

            client.send(0, "x".repeat(20_000)).await;
            client.tell(Event::End(0)).await;
            assert_eq!(client.read(0, None).await, "x".repeat(20_000) + "bye");
        }
    });
}

#[test]
fn a_port_forward_reaches_the_pods_own_loopback() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::new("inside")).await;
        pod.start(ContainerSpec::script(
            "web",
            "echo inside >/tmp/page; httpd -p 127.0.0.1:80 -h /tmp; echo up; sleep 999",
        ))
        .await
        .await_output("up")
        .await;
        let mut client = Client::port_forward(&forward_url(&pod, vec![80]).await, Transport::Spdy).await;
        client.dial(0, 80).await;
        client.send(0, "GET /page HTTP/1.0\r\n\r\n").await;
        assert!(client.read(0, None).await.ends_with("inside\n"));
    });
}

#[test]
fn older_websocket_clients_are_served() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("older")).await;
        let container = pod.start(ContainerSpec::sleeper("app")).await;
        let url = exec_url(&container, PLAIN, "read word; echo $word; exit 3").await.unwrap();
        let mut socket = websocket(&url, "base64.channel.k8s.io").await;
        socket.send(Message::text(format!("0{}", BASE64_STANDARD.encode("hi\n")))).await.unwrap();
        let texts =
            socket.filter_map(async |message| message.ok().filter(Message::is_text)).map(|message| message.to_string());
        let status = BASE64_STANDARD.encode("command terminated with non-zero exit code: 3");
        assert_eq!(
            texts.collect::<Vec<_>>().await,
            ["1".into(), format!("1{}", BASE64_STANDARD.encode("hi\n")), format!("3{status}")]
        );

        let port = echo_server().await;
        let mut socket = websocket(&forward_url(&pod, vec![port.into()]).await, "v4.channel.k8s.io").await;
        socket.send(Message::binary(&b"\0ping"[..])).await.unwrap();
        let [low, high] = port.to_le_bytes();
        let data = socket.filter_map(async |message| message.ok().filter(Message::is_binary)).map(Message::into_data);
        assert_eq!(data.take(3).collect::<Vec<_>>().await, [&[0, low, high][..], &[1, low, high], b"\0ping"]);
    });
}

mod heavy {
    use super::*;

    #[test]
    fn a_slow_reader_gets_every_byte_before_the_status_and_nothing_piles_up() {
        on_node(async |node| {
            let container = sleeper(node).await;
            let peak_kib = || {
                sh(&format!("awk '/VmHWM/ {{print $2}}' /proc/{}/status", node.daemon_pid())).parse::<u64>().unwrap()
            };
            let before = peak_kib();
            for transport in TRANSPORTS {
                let script = "rm -f /tmp/sent; dd if=/dev/zero bs=1000000 count=200 2>/dev/null; touch /tmp/sent";
                let mut client = exec(&container, transport, PLAIN, script).await;
                let first = client.read(STDOUT, Some("\0")).await.len();
                tokio::time::sleep(Duration::from_secs(2)).await;
                container.exec("[ ! -e /tmp/sent ]").await;
                let ending = client.finish().await;
                assert_eq!((first + ending.stdout.len(), &ending.status["status"]), (200_000_000, &"Success".into()));
            }
            assert!(peak_kib() - before < 30_000);
        });
    }
}
