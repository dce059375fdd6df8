//! Generates the protocol types, compiles the pause program, and prepares the static link.

use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    generate_protocols()?;
    if env::var("CARGO_CFG_TARGET_FEATURE")?.split(',').any(|feature| feature == "crt-static") {
        link_libseccomp_statically()?;
        pack_relocations()?;
    }
    compile_pause()
}

/// `libseccomp-sys` asks for the shared library unless told the archive's folder, which differs by
/// distribution. This linker script answers that request with the archive, wherever it is.
fn link_libseccomp_statically() -> Result<(), Box<dyn Error>> {
    let folder = env::var("OUT_DIR")?;
    fs::write(Path::new(&folder).join("libseccomp.so"), "INPUT(-l:libseccomp.a)\n")?;
    println!("cargo::rustc-link-search=native={folder}");
    Ok(())
}

/// Saves 700 KiB that every start reads. A glibc before 2.36 would crash on them.
fn pack_relocations() -> Result<(), Box<dyn Error>> {
    let libc = String::from_utf8(Command::new("getconf").arg("GNU_LIBC_VERSION").output()?.stdout)?;
    if libc.starts_with("glibc ") && *libc >= *"glibc 2.36" && env::var("HOST")? == env::var("TARGET")? {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
    Ok(())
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

fn compile_pause() -> Result<(), Box<dyn Error>> {
    const SOURCE: &str = "src/linux/pause_program.rs";
    println!("cargo::rerun-if-changed={SOURCE}");
    // Under `cargo clippy` the wrapper is clippy, so this program is linted with the rest.
    let wrapper = env::var_os("RUSTC_WORKSPACE_WRAPPER").filter(|wrapper| !wrapper.is_empty());
    let mut words = wrapper.into_iter().chain(env::var_os("RUSTC"));
    let mut rustc = Command::new(words.next().ok_or("RUSTC is not set")?);
    rustc.args(words).args([SOURCE, "--edition=2024", "--target", &env::var("TARGET")?]);
    rustc.args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-Crelocation-model=static"]);
    rustc.args(["-Clink-arg=-nostdlib", "-Clink-arg=-static", "-Clink-arg=-Wl,-z,norelro"]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let status = rustc.arg("-o").arg(Path::new(&env::var("OUT_DIR")?).join("pause")).status()?;
    if status.success() { Ok(()) } else { Err(format!("compile {SOURCE}: {status}").into()) }
}
