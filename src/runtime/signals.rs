//! Signals as CRI, images and Linux name them.

use crate::proto::v1;

const RTMIN: i32 = 34;
const RTMAX: i32 = 64;

/// The Linux number for `SIGTERM`, `term`, `15`, `SIGRTMIN+3` or CRI's `SIGRTMINPLUS3`.
pub fn number(text: &str) -> Option<i32> {
    let name = text.trim().to_ascii_uppercase().replace("PLUS", "+").replace("MINUS", "-");
    let name = name.trim_start_matches("SIG");
    let offset = |rest: &str| if rest.is_empty() { Some(0) } else { rest.parse::<i8>().ok().map(i32::from) };
    let number = match (name.strip_prefix("RTMIN"), name.strip_prefix("RTMAX"), name) {
        (Some(rest), ..) => RTMIN + offset(rest)?,
        (_, Some(rest), _) => RTMAX + offset(rest)?,
        (.., "CLD") => libc::SIGCHLD,
        (.., "IOT") => libc::SIGABRT,
        (.., "POLL") => libc::SIGIO,
        _ => {
            name.parse().ok().or_else(|| Some(format!("SIG{name}").parse::<nix::sys::signal::Signal>().ok()? as i32))?
        }
    };
    (1..=RTMAX).contains(&number).then_some(number)
}

/// CRI's name for a Linux number.
pub fn to_cri(wanted: i32) -> v1::Signal {
    static BY_NUMBER: std::sync::LazyLock<Vec<(Option<i32>, v1::Signal)>> = std::sync::LazyLock::new(|| {
        let all = (1..).map_while(|value| v1::Signal::try_from(value).ok());
        all.map(|signal| (number(signal.as_str_name()), signal)).collect()
    });
    BY_NUMBER
        .iter()
        .find(|(number, _)| *number == Some(wanted))
        .map_or(v1::Signal::RuntimeDefault, |(_, signal)| *signal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_linux_number() {
        let spellings = ["SIGQUIT", "term", "9", "SIGRTMIN+3", "SIGRTMAXMINUS1", "SIGIOT", "SIGNOPE", "0", "65"];
        assert_eq!(spellings.map(number), [Some(3), Some(15), Some(9), Some(37), Some(63), Some(6), None, None, None]);
        assert_eq!([9, 15, 37].map(to_cri), [v1::Signal::Sigkill, v1::Signal::Sigterm, v1::Signal::Sigrtminplus3]);
    }
}
