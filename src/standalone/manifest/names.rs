//! The forms of Kubernetes' names. Each check returns what is wrong, if anything.

fn is_word(text: &str, longest: usize, edge: fn(&u8) -> bool, inner: &[u8]) -> bool {
    let bytes = text.as_bytes();
    let edges = bytes.first().is_some_and(edge) && bytes.last().is_some_and(edge);
    edges && bytes.len() <= longest && bytes.iter().all(|byte| edge(byte) || inner.contains(byte))
}

fn is_lower(byte: &u8) -> bool {
    byte.is_ascii_lowercase() || byte.is_ascii_digit()
}

fn unless(holds: bool, text: &str, rule: &str) -> Option<String> {
    (!holds).then(|| format!("{text:?} {rule}"))
}

pub fn label(text: &str) -> Option<String> {
    let rule = "must be at most 63 lower-case letters, digits and '-', with a letter or digit at each end";
    unless(is_word(text, 63, is_lower, b"-"), text, rule)
}

pub fn subdomain(text: &str) -> Option<String> {
    let rule = "must be at most 253 lower-case letters, digits, '-' and '.', with a letter or digit at each end";
    unless(text.len() <= 253 && text.split('.').all(|part| is_word(part, 253, is_lower, b"-")), text, rule)
}

/// A domain that may end in a dot or hold underscores, as in a search list.
pub fn domain(text: &str) -> Option<String> {
    let plain = text.strip_suffix('.').unwrap_or(text).replace('_', "x");
    unless(text == "." || subdomain(&plain).is_none(), text, "is not a lower-case domain name")
}

pub fn label_value(text: &str) -> Option<String> {
    let rule = "must be at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";
    unless(text.is_empty() || is_word(text, 63, u8::is_ascii_alphanumeric, b"-_."), text, rule)
}

/// The key of a label or an annotation.
pub fn qualified(text: &str) -> Option<String> {
    let (prefix, name) = text.split_once('/').unwrap_or(("x", text));
    let holds = subdomain(prefix).is_none() && !name.is_empty() && label_value(name).is_none();
    unless(holds, text, "must be at most 63 letters, digits, '-', '_' and '.', after an optional domain and '/'")
}

/// A key of a ConfigMap or a Secret, which becomes a file's name.
pub fn data_key(text: &str) -> Option<String> {
    let allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    let holds = is_word(text, 253, allowed, b"") && text != "." && !text.starts_with("..");
    unless(holds, text, "must be letters, digits, '-', '_' and '.', and not start with '..'")
}

pub fn port_name(text: &str) -> Option<String> {
    let holds = is_word(text, 15, is_lower, b"-") && text.contains(char::is_alphabetic) && !text.contains("--");
    unless(holds, text, "must be a number without quotes, or a name of at most 15 lower-case letters, digits and '-'")
}

pub fn variable(text: &str) -> Option<String> {
    let holds = !text.is_empty() && text.bytes().all(|byte| (b' '..=b'~').contains(&byte) && byte != b'=');
    unless(holds, text, "must be printable ASCII without '='")
}

/// One word of a line in a file such as resolv.conf.
pub fn word(text: &str) -> Option<String> {
    unless(text.bytes().all(|byte| byte.is_ascii_graphic()), text, "must be printable ASCII without spaces")
}

pub fn address(text: &str) -> Option<String> {
    unless(text.parse::<std::net::IpAddr>().is_ok(), text, "is not an IP address")
}

pub fn ipv4(text: &str) -> Option<String> {
    unless(
        text.parse::<std::net::Ipv4Addr>().is_ok(),
        text,
        "is not an IPv4 address, which is all that the built-in network has",
    )
}

fn climbs(path: &str) -> bool {
    path.split('/').any(|part| part == "..") || path.contains('\0')
}

/// A path below a volume.
pub fn relative_path(text: &str) -> Option<String> {
    unless(!text.starts_with('/') && !climbs(text), text, "must be a relative path without '..'")
}

/// The path of a file that hull writes into a volume, where names that start with `..` are its own.
pub fn item_path(text: &str) -> Option<String> {
    let first = text.split('/').find(|part| !matches!(*part, "" | "."));
    relative_path(text).or(unless(
        first.is_some_and(|part| !part.starts_with("..")),
        text,
        "must name a file, and not start with '..'",
    ))
}

pub fn host_path(text: &str) -> Option<String> {
    unless(text.starts_with('/') && !climbs(text), text, "must be an absolute path without '..'")
}

/// The candidate that a mistyped word most likely meant.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    let distances = candidates.into_iter().map(|name| (strsim::damerau_levenshtein(&word, &name.to_lowercase()), name));
    distances.filter(|(distance, _)| *distance <= 1 + word.len() / 4).min().map(|(_, name)| name)
}
