//! Generates the protocol types.

use std::error::Error;
use std::fs;

fn main() -> Result<(), Box<dyn Error>> {
    generate_protocols()
}

fn generate_protocols() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = fs::read_dir("proto")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    tonic_prost_build::configure()
        .btree_map(".")
        // These hold credentials; `src/proto.rs` gives them a `Debug` that does not print them.
        .skip_debug([".runtime.v1.AuthConfig", ".runtime.v1.KeyValue"])
        .compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
