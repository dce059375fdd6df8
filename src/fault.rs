//! Fault points, for tests of recovery. A release build has none.
//!
//! If `HULL_FAULTS` names a folder, each point appends its name to the file `reached` there. A file
//! named after a point is used up by it, and says what happens: `error`, `kill`, or `stall`.

use crate::error::Result;

#[cfg(not(debug_assertions))]
pub fn point(_name: &str) -> Result<()> {
    Ok(())
}

#[cfg(debug_assertions)]
pub fn point(name: &str) -> Result<()> {
    use std::fs::{self, File};
    use std::io::Write;

    let Some(folder) = std::env::var_os("HULL_FAULTS").map(std::path::PathBuf::from) else { return Ok(()) };
    File::options()
        .append(true)
        .create(true)
        .open(folder.join("reached"))?
        .write_all(format!("{name}\n").as_bytes())?;
    let Ok(action) = fs::read_to_string(folder.join(name)) else { return Ok(()) };
    fs::remove_file(folder.join(name))?;
    match action.trim() {
        "kill" => nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL)?,
        "stall" => std::thread::sleep(std::time::Duration::from_millis(100)),
        _ => crate::bail!(Failed, "injected fault at {name}"),
    }
    Ok(())
}
