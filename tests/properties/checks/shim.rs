//! The shim's protocol: packets are read whole or refused, and a pod that forges reports is never believed.

use std::os::fd::AsFd;

use hull::linux::message;
use hull::shim::launch::{Launch, MAX_MESSAGE};
use hull::shim::protocol::{Event, OutputRequest, Report, Request};
use prost::Message;
use rustix::process::Pid;

/// Each byte 0xff ends a packet.
pub fn packets(input: &[u8]) {
    let framed = |body: &[u8]| {
        let mut packet = Vec::new();
        prost::encode_length_delimiter(body.len(), &mut packet).unwrap();
        [&packet, body].concat()
    };
    let packets: Vec<_> = input.split(|byte| *byte == 0xff).take(8).map(framed).collect();
    for packet in [&packets[0], input].into_iter().filter(|packet| !packet.is_empty()) {
        crosses_unchanged::<Request>(packet);
        crosses_unchanged::<Event>(packet);
        crosses_unchanged::<Report>(packet);
        crosses_unchanged::<OutputRequest>(packet);
    }
    forgeries_change_nothing(&packets);
}

fn crosses_unchanged<M: Message + Default + PartialEq + std::fmt::Debug>(packet: &[u8]) {
    let (near, far) = message::pair().unwrap();
    rustix::io::write(&near, packet).unwrap();
    if let Ok(received) = message::receive::<M>(&far) {
        let (first, _) = received.expect("a packet is not the end of the stream");
        message::send(&near, &first, &[near.as_fd()]).unwrap();
        let (second, descriptors) = message::receive::<M>(&far).unwrap().unwrap();
        assert_eq!((second, descriptors.len()), (first, 1));
    }
}

/// This process stands for one in the pod that has taken the helper's socket.
fn forgeries_change_nothing(packets: &[Vec<u8>]) {
    let (socket, stolen) = Launch::sockets().unwrap();
    let helper = Pid::from_raw(i32::MAX).unwrap();
    for packet in packets {
        match Report::decode_length_delimited(packet.as_slice()) {
            Ok(report) => message::send(&stolen, &report, &[std::io::stdin().as_fd()]).unwrap(),
            Err(_) => drop(rustix::io::write(&stolen, packet).unwrap()),
        }
    }
    drop(stolen);
    let mut launch = Launch { is_exposed: true, ..Launch::of(helper, socket) };
    assert!(launch.read_reports(None));
    assert!(launch.pid == helper && launch.stage.is_none() && launch.handle.is_none());
    assert!(launch.failure.expect("a forgery fails the launch").len() <= MAX_MESSAGE);
}
