//! A container's command, environment and working directory.

use oci_spec::runtime as oci;

use super::user::User;
use super::{Request, clean};
use crate::ensure;
use crate::error::Result;
use crate::linux::DEFAULT_PATH;

pub fn describe(request: &Request, user: &User, environment: &[Vec<u8>], open_files: u64) -> Result<oci::Process> {
    let of_image = request.image.and_then(|image| image.working_dir().as_deref());
    let directory =
        [request.config.working_dir.as_str(), of_image.unwrap_or_default()].into_iter().find(|path| !path.is_empty());
    let mut identity = oci::User::default();
    identity.set_uid(user.uid).set_gid(user.gid).set_additional_gids(Some(user.groups.clone()));
    let limit =
        oci::PosixRlimitBuilder::default().typ(oci::PosixRlimitType::RlimitNofile).soft(open_files).hard(open_files);
    let mut process = oci::Process::default();
    process
        .set_args(Some(arguments(request)?))
        .set_env(Some(environment.iter().map(|variable| String::from_utf8_lossy(variable).into_owned()).collect()))
        .set_cwd(clean(directory.unwrap_or("/")))
        .set_user(identity)
        .set_terminal(Some(request.config.tty))
        .set_rlimits(Some(vec![limit.build()?]));
    Ok(process)
}

/// `command` replaces the image's ENTRYPOINT and discards its CMD; `args` replaces CMD.
fn arguments(request: &Request) -> Result<Vec<String>> {
    let (mut command, mut args) = (&request.config.command[..], &request.config.args[..]);
    if let (true, Some(image)) = (command.is_empty(), request.image) {
        command = image.entrypoint().as_deref().filter(|entrypoint| *entrypoint != [""]).unwrap_or_default();
        if args.is_empty() {
            args = image.cmd().as_deref().unwrap_or_default();
        }
    }
    let arguments = [command, args].concat();
    ensure!(!arguments.is_empty(), Invalid, "neither the request nor the image gives a command");
    ensure!(!arguments.iter().any(|argument| argument.contains('\0')), Invalid, "an argument holds a NUL byte");
    Ok(arguments)
}

/// `NAME=value` entries. A later source wins: our defaults, the image, the request, CDI.
pub fn environment(request: &Request, of_devices: &[String], home: &str) -> Result<Vec<Vec<u8>>> {
    let (path, hostname) = (format!("PATH={DEFAULT_PATH}"), format!("HOSTNAME={}", request.sandbox.hostname()?));
    let defaults = [path.as_str(), &hostname].into_iter().chain(request.config.tty.then_some("TERM=xterm"));
    let of_image = request.image.and_then(|image| image.env().as_ref()).into_iter().flatten().map(String::as_str);
    let mut entries: Vec<Vec<u8>> =
        defaults.chain(of_image).filter(|entry| entry.contains('=')).map(Into::into).collect();
    for variable in &request.config.envs {
        ensure!(
            !variable.key.is_empty() && !variable.key.contains('='),
            Invalid,
            "{:?} is not a variable's name",
            variable.key
        );
        entries.push([variable.key.as_bytes(), b"=", &variable.value].concat());
    }
    entries.extend(of_devices.iter().map(|entry| entry.clone().into_bytes()));

    let (mut places, mut environment) = (std::collections::HashMap::new(), Vec::new());
    for entry in entries {
        let name = entry.split(|byte| *byte == b'=').next().unwrap_or_default().to_vec();
        ensure!(!entry.contains(&0), Invalid, "the variable {:?} holds a NUL byte", String::from_utf8_lossy(&name));
        match *places.entry(name).or_insert(environment.len()) {
            place if place == environment.len() => environment.push(entry),
            place => environment[place] = entry,
        }
    }
    if !places.contains_key(&b"HOME"[..]) {
        environment.push(format!("HOME={home}").into_bytes());
    }
    Ok(environment)
}
