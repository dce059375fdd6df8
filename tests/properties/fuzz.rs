//! The checks under libFuzzer. `HULL_FUZZ` names one; `lab/fuzz` builds and runs them.
#![no_main]

mod checks;

use std::sync::LazyLock;

use checks::{layer, names, shim, spdy};

static CHECK: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("HULL_FUZZ").unwrap_or_default().as_str() {
    "layer" => |input| _ = layer::is_stored(input),
    "quantity" => names::quantity,
    "reference" => names::reference,
    "selector" => names::selector,
    "shim" => shim::packets,
    "spdy" => spdy::frames,
    other => panic!("there is no fuzz target {other:?}"),
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));
