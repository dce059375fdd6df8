//! The daemon's settings, locks and sockets.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use hull::proto::v1;

use crate::support::*;

fn failure(node: &Node, arguments: &[&str]) -> String {
    let output = node.hull().arg("serve").args(arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_second_daemon_and_bad_settings_are_refused_by_name() {
    on_node(async |node| {
        assert_contains(&failure(node, &["--run-dir", "/run/other"]), "another hull daemon is using /var/lib/hull");
        assert_contains(&failure(node, &["--config", "/run/missing.toml"]), "/run/missing.toml");
        sh("mkdir -p /run/shared/containers; touch /run/shared/containers/theirs");
        assert_contains(&failure(node, &["--root", "/run/shared", "--run-dir", "/run/other"]), "name a new folder");
        assert_eq!(sh("cd /run/shared; stat -c %a .; find . -type f"), "755\n./containers/theirs");
        let cases = [
            ("[runtime]\nopen_file = 1", "line 2: unknown field `open_file`"),
            ("[streaming]\naddress = \"0.0.0.0:0\"", "loopback"),
        ];
        for (text, cause) in cases {
            fs::write("/run/bad.toml", text).unwrap();
            assert_contains(
                &failure(node, &["--config", "/run/bad.toml", "--root", "/run/root", "--run-dir", "/run/other"]),
                cause,
            );
        }

        // As a Windows editor saves it, and then with no file at all.
        fs::write("/etc/hull/config.toml", "\u{feff}[handler.named]\r\n").unwrap();
        for handlers in [2, 1] {
            node.restart().await;
            assert_eq!(
                node.cri().status(v1::StatusRequest::default()).await.unwrap().into_inner().runtime_handlers.len(),
                handlers
            );
            let _ = fs::remove_file("/etc/hull/config.toml");
        }
    });
}

#[test]
fn a_client_that_sends_the_sockets_path_as_its_authority_is_served() {
    on_node(async |_| {
        let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
            [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
        };
        let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
        // POST, http, the path, the authority, the content type. Only the authority goes in HPACK's table.
        let headers = |authority: &[u8]| {
            [
                b"\x83\x86\x04",
                &text("/runtime.v1.RuntimeService/Version")[..],
                authority,
                b"\x0f\x10",
                &text("application/grpc"),
            ]
            .concat()
        };
        let by_index = [&b"\x41"[..], &text(Node::SOCKET)].concat();
        let by_name = [&b"\x40"[..], &text(":authority"), &text("%2Frun%2Fhull%2Fhull.sock")].concat();

        let mut socket = UnixStream::connect(Node::SOCKET).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(&[&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(4, 0, 0, b"")].concat()).unwrap();
        for (stream, authority) in [(1, &by_index[..]), (3, &by_name), (5, b"\xbf")] {
            socket
                .write_all(&[frame(1, 4, stream, &headers(authority)), frame(0, 1, stream, &[0; 5])].concat())
                .unwrap();
            let answer = loop {
                let mut header = [0; 9];
                socket.read_exact(&mut header).unwrap();
                let mut payload = vec![0; u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize];
                socket.read_exact(&mut payload).unwrap();
                assert!(![3, 7].contains(&header[3]), "stream {stream} was reset");
                if header[3] == 0 {
                    break payload;
                }
            };
            assert_contains(&String::from_utf8_lossy(&answer), "hull");
        }
    });
}
