//! Choosing a container's AppArmor profile.

use parking_lot::Mutex;

use super::{Profile, SecurityContext};
use crate::ensure;
use crate::error::Result;
use crate::linux::apparmor;

const DEFAULT_NAME: &str = "hull-default";
const DEFAULT_TEXT: &str = include_str!("hull-default.apparmor");

/// Whether this daemon has loaded its version of the default profile.
#[derive(Default)]
pub struct DefaultProfile(Mutex<bool>);

pub fn resolve(context: &SecurityContext, default: &DefaultProfile) -> Result<Option<String>> {
    let name = match Profile::of(context.apparmor.as_ref(), &context.apparmor_profile)? {
        _ if context.privileged => return Ok(None),
        Profile::Unconfined => return Ok(None),
        Profile::Unset if !apparmor::enabled() => return Ok(None),
        Profile::Unset | Profile::RuntimeDefault => DEFAULT_NAME,
        Profile::Localhost(name) => name,
    };
    ensure!(
        apparmor::enabled(),
        Precondition,
        "AppArmor profile {name} cannot be enforced: this machine does not run AppArmor"
    );
    if name == DEFAULT_NAME {
        let mut is_current = default.0.lock();
        if !*is_current || !apparmor::is_loaded(name)? {
            apparmor::load(DEFAULT_TEXT)?;
            *is_current = true;
        }
    } else {
        ensure!(apparmor::is_loaded(name)?, Precondition, "AppArmor profile {name} is not loaded");
    }
    Ok(Some(name.into()))
}
