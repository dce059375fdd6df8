//! SPDY frames: a sound stream arrives whole, however it is split and whatever follows it.

use std::io::Write;

use hull::streaming::spdy;

pub const CONTROL: u32 = 0x8003_0000;
const SYN_STREAM: u32 = CONTROL | 1;
const FIN: u8 = 1;

pub fn frame(kind: u32, flags: u8, body: &[u8]) -> Vec<u8> {
    [&kind.to_be_bytes()[..], &(u32::from(flags) << 24 | body.len() as u32).to_be_bytes(), body].concat()
}

/// Sends `input` as stream 1's data, and then raw. Its first byte says how many bytes arrive at a time.
pub fn frames(input: &[u8]) {
    let Some((step, input)) = input.split_first() else { return };
    let mut opening = flate2::write::ZlibEncoder::new(vec![0, 0, 0, 1, 0, 0, 0, 0, 0, 0], Default::default());
    opening.write_all(&[0; 4]).and_then(|()| opening.flush()).unwrap();
    let mut sent = frame(SYN_STREAM, 0, opening.get_ref());
    sent.extend(input.chunks(100).flat_map(|piece| frame(1, 0, piece)));
    sent.extend([&frame(1, FIN, &[]), input].concat());

    let pieces = futures_util::stream::iter(sent.chunks(usize::from(*step) + 1).map(std::io::Result::Ok));
    let mut received = Vec::new();
    let collect = async |mut streams: tokio::sync::mpsc::Receiver<spdy::Stream>| {
        let mut first = streams.recv().await.unwrap();
        while let Some(bytes) = first.channel.input.next().await {
            received.extend(bytes);
        }
        while streams.recv().await.is_some() {}
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(spdy::serve(tokio_util::io::StreamReader::new(pieces), tokio::io::sink(), collect));
    assert_eq!(received, input);
}
