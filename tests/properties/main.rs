//! Seeded property tests of the parsers that hull has of its own. `fuzz.rs` has the same checks under a fuzzer.

mod checks;

use std::cell::Cell;

use checks::{layer, names, shim, spdy};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn holds<T: AsRef<[u8]> + std::fmt::Debug>(cases: u32, inputs: impl Strategy<Value = T>, check: impl Fn(&[u8])) {
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let checked = TestRunner::new(config).run(&inputs, |input| {
        check(input.as_ref());
        Ok(())
    });
    checked.unwrap();
}

#[test]
fn references() {
    holds(20_000, "([a-cA1]{1,3}|[./:]|[-_@%?#\\[\\] é]|localhost|\\.\\.|:5000/){1,7}", names::reference);
}

#[test]
fn selectors() {
    holds(2000, "([ab1é]|[=!<>(), ]| in | notin ){0,8}", names::selector);
}

#[test]
fn quantities() {
    holds(2000, "[-+]?[0-9]{0,22}(\\.[0-9]{0,22})?([eE][-+]?[0-9]{0,4}|[numkKMGEé]?i?)", names::quantity);
}

#[test]
fn spdy_frames() {
    let kinds = prop_oneof![0..6u32, spdy::CONTROL..spdy::CONTROL + 10, any::<u32>()];
    let frame = (kinds, 0..3u8, vec(prop_oneof![0..4u8, any::<u8>()], 0..24));
    let frames = vec(frame.prop_map(|(kind, flags, body)| spdy::frame(kind, flags, &body)), 0..12);
    holds(1000, (0..40u8, frames).prop_map(|(step, frames)| [vec![step], frames.concat()].concat()), spdy::frames);
}

#[test]
fn shim_packets() {
    // Mostly the tags of the first fields, and small values.
    let tags = (1..8u8, prop_oneof![Just(0), Just(2)]).prop_map(|(field, wire)| field << 3 | wire);
    holds(2000, vec(prop_oneof![4 => tags, 4 => 0..4u8, 1 => any::<u8>(), 1 => Just(0xff)], 0..12), shim::packets);
}

#[test]
fn layers() {
    let (cases, stored) = (1000, Cell::new(0));
    let path = "(@/|\\.\\./|a/|b/){0,3}(a|b|\\.\\.|@|\\.wh\\.a|\\.wh\\.\\.wh\\.\\.opq)";
    let entries = format!("([01256]{path}\\|{path}\n|[LKx]a\\|\\|(path=|linkpath=)?{path}\n){{1,5}}");
    let inputs = proptest::string::string_regex(&entries).unwrap();
    holds(cases, inputs, |input| stored.set(stored.get() + u32::from(layer::is_stored(input))));
    assert!(0 < stored.get() && stored.get() < cases, "{stored:?} of {cases} were stored");
}
