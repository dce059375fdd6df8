//! Cutting one source's output into whole lines, so that it can be mixed with another's.

/// A longer line is broken, so that output without line breaks takes no more memory than this.
const LONGEST_LINE: usize = 1 << 20;

/// The line that is not finished yet.
#[derive(Default)]
pub struct Lines(Vec<u8>);

impl Lines {
    /// The lines that `data` completes, each behind `prefix`.
    pub fn feed(&mut self, prefix: &str, data: &[u8]) -> Vec<u8> {
        let mut whole = Vec::new();
        for piece in data.split_inclusive(|byte| *byte == b'\n') {
            self.0.extend(piece);
            if piece.ends_with(b"\n") || self.0.len() > LONGEST_LINE {
                whole.extend(self.finish(prefix));
            }
        }
        whole
    }

    /// Whatever is left, as a line.
    pub fn finish(&mut self, prefix: &str) -> Vec<u8> {
        match std::mem::take(&mut self.0) {
            line if line.is_empty() => line,
            line => [prefix.as_bytes(), line.strip_suffix(b"\n").unwrap_or(&line), b"\n"].concat(),
        }
    }
}
