//! The user's registry logins, from Docker's `config.json` and its credential helpers.

use std::io::Write;
use std::process::{Command, Stdio};

use serde::Deserialize;

use crate::error::{Context, Result};
use crate::image::{DockerConfig, Reference};
use crate::linux::files::if_present;
use crate::proto::v1::AuthConfig;
use crate::{ensure, error};

/// The user name that marks a helper's secret as a refresh token.
const TOKEN_USER: &str = "<token>";

/// The user's login for an image's registry.
pub fn credentials(image: &Reference) -> Result<Option<AuthConfig>> {
    let Some(path) = DockerConfig::path() else { return Ok(None) };
    let read = || DockerConfig::parse(&if_present(std::fs::read(&path))?.unwrap_or_default());
    let config = read().context(|| format!("read {}", path.display()))?;
    let Some((helper, server)) = config.helper(image) else { return Ok(config.credentials(image)) };
    // A public image needs no login, so a helper that cannot give one does not stop the pull.
    let helped = ask_helper(helper, server)
        .inspect_err(|error| eprintln!("Warning: docker-credential-{}: {error}", helper.escape_debug()));
    Ok(helped.ok().flatten().or_else(|| config.credentials(image)))
}

fn ask_helper(helper: &str, server: &str) -> Result<Option<AuthConfig>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Login {
        username: String,
        secret: String,
    }
    ensure!(!helper.contains('/'), Invalid, "a helper is a name, not a path");
    let mut program = Command::new(format!("docker-credential-{helper}"));
    let mut child = program.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    // A helper that exits without reading says why below.
    child.stdin.take().map(|mut stdin| stdin.write_all(server.as_bytes()));
    let output = child.wait_with_output()?;
    if output.stdout.starts_with(b"credentials not found") {
        return Ok(None);
    }
    ensure!(output.status.success(), Failed, "{}", output.status);
    let Login { username, secret } =
        serde_json::from_slice(&output.stdout).map_err(|_| error!(Failed, "its answer is not a login"))?;
    Ok(Some(match username == TOKEN_USER {
        true => AuthConfig { identity_token: secret, ..AuthConfig::default() },
        false => AuthConfig { username, password: secret, ..AuthConfig::default() },
    }))
}
