//! Input past a stated limit is refused by a daemon that has little memory to spare, and that serves on.

use std::fs;

use hull::proto::v1;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::Code;

use crate::streaming::client::{ask_for_spdy, websocket};
use crate::streaming::{PLAIN, exec_url, sleeper};
use crate::support::*;

/// An allocation past the cap aborts the daemon.
fn with_memory_cap(mebibytes: u64, test: impl AsyncFnOnce(&Node)) {
    on_node(async |node| {
        sh(&format!("prlimit --pid {} --data={}", node.daemon_pid(), mebibytes << 20));
        test(node).await;
        let status = procfs::process::Process::new(node.daemon_pid() as i32).unwrap().status().unwrap();
        println!("peak: {} MiB", status.vmhwm.expect("the daemon lives") >> 10);
    });
}

async fn until_closed(mut socket: TcpStream) {
    let _closed_or_reset = tokio::time::timeout(PATIENCE, socket.read_to_end(&mut Vec::new())).await.unwrap();
}

#[test]
fn a_request_and_an_execs_output() {
    with_memory_cap(256, async |node| {
        let request = |size| v1::VersionRequest { version: "x".repeat(size) };
        assert_eq!(node.cri().version(request(8 << 20)).await.unwrap().into_inner().version, "0.1.0");
        refused(node.cri().version(request(17 << 20)).await, Code::OutOfRange);

        let script = "dd if=/dev/zero bs=1M count=12 >&2; dd if=/dev/zero bs=1M count=300";
        let flood = sleeper(node).await.try_exec(script, 0).await.unwrap();
        assert_eq!((flood.exit_code, (flood.stdout.len() + flood.stderr.len()) >> 20), (0, 15));
    });
}

#[test]
fn frames_and_waiting_streams() {
    with_memory_cap(256, async |node| {
        let container = sleeper(node).await;
        let url = async || exec_url(&container, PLAIN, "sleep 9999").await;
        let (mut socket, _) = ask_for_spdy(&url().await.unwrap(), "v4.channel.k8s.io").await;
        socket.write_all(&[0x80, 3, 0, 1, 0, 0xff, 0xff, 0xff]).await.unwrap();
        until_closed(socket).await;

        // The head of a binary message of 1 GiB.
        let mut socket = websocket(&url().await.unwrap(), "v5.channel.k8s.io").await.into_inner();
        socket.write_all(&[&[0x82, 0xff][..], &(1_u64 << 30).to_be_bytes(), &[0; 4]].concat()).await.unwrap();
        until_closed(socket).await;

        let mut waiting = 0;
        let refusal = loop {
            match url().await {
                Ok(_) => waiting += 1,
                refusal => break refused(refusal, Code::FailedPrecondition),
            }
        };
        assert!(waiting >= 1000, "{refusal}");
    });
}

#[test]
fn manifests() {
    with_memory_cap(512, async |node| {
        let refuses = |files: &[String], message| {
            let mut apply = node.hull();
            apply.arg("apply");
            for (index, content) in files.iter().enumerate() {
                let path = node.scratch.join(index.to_string());
                fs::write(&path, content).unwrap();
                apply.arg("-f").arg(path);
            }
            let output = apply.output().unwrap();
            assert_eq!(output.status.code(), Some(1));
            assert_contains(&String::from_utf8_lossy(&output.stderr), message);
        };
        let map = |fields: &str| format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: a}}\n{fields}");
        let laughs = |levels| {
            let level = |n: u32| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
            map(&format!("a0: &a0 {{a: b}}\n{}", (1..levels).map(level).collect::<String>()))
        };
        let expands = "expands to more than the limit";
        refuses(&[laughs(12)], expands);
        refuses(&vec![laughs(5); 200], expands);
        refuses(&[format!("{{\"a\":[{}0]}}", r#"{"a":0},"#.repeat(1_000_000))], expands);
        refuses(&["a\n---\n".repeat(1_000_000)], expands);
        refuses(&[format!("a: {}{}", "[".repeat(100), "]".repeat(100))], "nested deeper than the limit");
        refuses(&[map(&format!("data: {{a: {}}}", "x".repeat(1_100_000)))], "limit of 1 MiB");
        let endless = node.hull().args(["apply", "-f", "/dev/zero"]).output().unwrap();
        assert_contains(&String::from_utf8_lossy(&endless.stderr), "limit of 8 MiB");
    });
}
