//! An object's entry in a CRI list, encoded once for each state that it is listed in.

use bytes::Bytes;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Encoded(Mutex<Option<(i32, Bytes)>>);

impl Encoded {
    /// Nothing in a summary but its state may ever change.
    pub fn get<M: prost::Message>(&self, state: impl Into<i32>, summarize: impl FnOnce() -> M) -> Bytes {
        let (mut known, state) = (self.0.lock(), state.into());
        known.take_if(|(then, _)| *then != state);
        known.get_or_insert_with(|| (state, summarize().encode_to_vec().into())).1.clone()
    }
}
