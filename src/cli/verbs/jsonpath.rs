//! kubectl's JSONPath templates, such as `{range .items[*]}{.metadata.name}{"\n"}{end}`.

use std::cmp::Ordering;

use serde_json::Value;

use crate::error::{Context, Result};
use crate::standalone::object::Json;
use crate::{bail, ensure, error};

const OPERATORS: [(&str, &[Ordering]); 6] = [
    ("==", &[Ordering::Equal]),
    ("!=", &[Ordering::Less, Ordering::Greater]),
    ("<=", &[Ordering::Less, Ordering::Equal]),
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("<", &[Ordering::Less]),
    (">", &[Ordering::Greater]),
];

#[derive(Clone)]
enum Step {
    Root,
    Field(String),
    Children,
    Descendants,
    Index(i64),
    Slice(Option<i64>, Option<i64>),
    Union(Vec<Vec<Step>>),
    /// Without a comparison, the path must merely exist.
    Filter(Vec<Step>, Option<(&'static [Ordering], Value)>),
}

#[derive(Clone)]
enum Part {
    Text(String),
    Path(Vec<Step>),
    Range(Vec<Step>, Vec<Part>),
}

#[derive(Clone)]
pub struct Template(Vec<Part>);

impl Template {
    pub fn parse(text: &str) -> Result<Self> {
        parts(&mut { text }, false).map(Self).context(|| format!("parse JSONPath {text:?}"))
    }

    /// One path, with or without its braces and first dot.
    pub fn of_path(path: &str) -> Result<Self> {
        Self::parse(&format!("{{{}}}", path.trim_start_matches('{').trim_end_matches('}')))
    }

    pub fn render(&self, root: &Value) -> String {
        render(&self.0, root, root)
    }

    /// What the template's paths find.
    pub fn values<'a>(&self, root: &'a Value) -> Vec<&'a Value> {
        self.0
            .iter()
            .flat_map(|part| if let Part::Path(steps) = part { walk(steps, root, root) } else { Vec::new() })
            .collect()
    }
}

/// Where `wanted` first is, outside quotes and brackets.
fn find_outside(text: &str, wanted: &str) -> Option<usize> {
    let (mut quote, mut depth, mut escaped) = (None, 0, false);
    text.char_indices().find_map(|(index, c)| {
        if quote.is_none() && depth == 0 && text[index..].starts_with(wanted) {
            return Some(index);
        }
        match (c, quote) {
            _ if escaped => {}
            (_, Some(open)) => quote = (c != open).then_some(open),
            ('"' | '\'', None) => quote = Some(c),
            ('[' | '(', None) => depth += 1,
            (']' | ')', None) => depth -= 1,
            _ => {}
        }
        escaped = c == '\\' && !escaped;
        None
    })
}

fn split_outside<'a>(text: &'a str, separator: &str) -> Option<(&'a str, &'a str)> {
    find_outside(text, separator).map(|index| (text[..index].trim(), &text[index + separator.len()..]))
}

fn quoted(text: &str) -> Option<&str> {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
}

fn parts(rest: &mut &str, in_range: bool) -> Result<Vec<Part>> {
    let mut found = Vec::new();
    while let Some((text, after)) = rest.split_once('{') {
        found.push(Part::Text(text.into()));
        let (action, after) = split_outside(after, "}").ok_or_else(|| error!(Invalid, "unclosed action"))?;
        *rest = after;
        if action == "end" {
            ensure!(in_range, Invalid, "{{end}} without a range");
            return Ok(found);
        }
        found.push(match (action.strip_prefix("range "), quoted(action)) {
            (Some(path), _) => Part::Range(steps(path.trim())?, parts(rest, true)?),
            (_, Some(text)) => Part::Text(serde_json::from_str(&format!("\"{text}\"")).unwrap_or_else(|_| text.into())),
            _ => Part::Path(steps(action)?),
        });
    }
    found.push(Part::Text(std::mem::take(rest).into()));
    Ok(found)
}

fn steps(path: &str) -> Result<Vec<Step>> {
    let mut found: Vec<Step> = path.starts_with('$').then_some(Step::Root).into_iter().collect();
    let mut rest = path.trim_start_matches(['$', '@']);
    while !rest.is_empty() {
        if let Some(inner) = rest.strip_prefix('[') {
            let (inner, after) = split_outside(inner, "]").ok_or_else(|| error!(Invalid, "unterminated array"))?;
            found.push(bracket(inner)?);
            rest = after;
            continue;
        }
        found.extend(rest.starts_with("..").then_some(Step::Descendants));
        rest = rest.trim_start_matches('.');
        let ends = |(index, c): &(usize, char)| matches!(c, '.' | '[') && !rest[..*index].ends_with('\\');
        let name;
        (name, rest) = rest.split_at(rest.char_indices().find(ends).map_or(rest.len(), |(index, _)| index));
        match name {
            "" => {}
            "*" => found.push(Step::Children),
            _ => found.push(Step::Field(name.replace('\\', ""))),
        }
    }
    Ok(found)
}

fn bracket(inner: &str) -> Result<Step> {
    let number = |text: &str| text.trim().parse::<i64>().map_err(|_| error!(Invalid, "invalid array index {text}"));
    let bound = |text: &str| Some(text).filter(|text| !text.trim().is_empty()).map(number).transpose();
    if let Some(test) = inner.strip_prefix("?(").and_then(|test| test.strip_suffix(')')) {
        let comparison =
            OPERATORS.iter().find_map(|(operator, outcomes)| Some((split_outside(test, operator)?, *outcomes)));
        let Some(((path, operand), outcomes)) = comparison else { return Ok(Step::Filter(steps(test.trim())?, None)) };
        let operand = match quoted(operand.trim()) {
            Some(text) => text.into(),
            None => serde_json::from_str(operand).map_err(|_| error!(Invalid, "put {operand} in quotes"))?,
        };
        return Ok(Step::Filter(steps(path)?, Some((outcomes, operand))));
    }
    Ok(match (split_outside(inner, ","), quoted(inner), inner.split_once(':')) {
        (Some((first, others)), ..) => Step::Union(vec![vec![bracket(first)?], vec![bracket(others.trim())?]]),
        (_, Some(path), _) => Step::Union(vec![steps(path)?]),
        (_, _, Some((start, end))) => Step::Slice(bound(start)?, bound(end)?),
        _ if inner == "*" => Step::Children,
        _ if inner.is_empty() => bail!(Invalid, "empty brackets"),
        _ => Step::Index(number(inner)?),
    })
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value.items().iter().chain(value.entries().values())
}

fn descendants(value: &Value) -> Vec<&Value> {
    [value].into_iter().chain(children(value).flat_map(descendants)).collect()
}

fn walk<'a>(steps: &[Step], start: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    steps
        .iter()
        .fold(vec![start], |values, step| values.into_iter().flat_map(|value| take_step(step, value, root)).collect())
}

fn take_step<'a>(step: &Step, value: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    let items = value.items();
    let from_start = |index: i64| if index < 0 { index + items.len() as i64 } else { index };
    let place = |index: i64| from_start(index).clamp(0, items.len() as i64) as usize;
    match step {
        Step::Root => vec![root],
        Step::Field(name) => value.get(name).into_iter().collect(),
        Step::Children => children(value).collect(),
        Step::Descendants => descendants(value),
        Step::Index(index) => {
            usize::try_from(from_start(*index)).ok().and_then(|at| items.get(at)).into_iter().collect()
        }
        Step::Slice(start, end) => {
            items.get(start.map_or(0, place)..end.map_or(items.len(), place)).into_iter().flatten().collect()
        }
        Step::Union(paths) => paths.iter().flat_map(|path| walk(path, value, root)).collect(),
        Step::Filter(path, test) => {
            let passes = |found: &Value| {
                test.as_ref().is_none_or(|(outcomes, operand)| {
                    let numeric = found.as_f64().zip(operand.as_f64()).map(|(left, right)| left.total_cmp(&right));
                    outcomes.contains(&numeric.unwrap_or_else(|| found.plain().cmp(&operand.plain())))
                })
            };
            items.iter().filter(|item| walk(path, item, root).into_iter().any(passes)).collect()
        }
    }
}

fn render(parts: &[Part], current: &Value, root: &Value) -> String {
    let one = |part: &Part| match part {
        Part::Text(text) => text.clone(),
        Part::Path(steps) => walk(steps, current, root).iter().map(|value| value.plain()).collect::<Vec<_>>().join(" "),
        Part::Range(steps, body) => walk(steps, current, root).iter().map(|value| render(body, value, root)).collect(),
    };
    parts.iter().map(one).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renders_as_kubectl_does() {
        let list = serde_json::json!({"kind": "List", "items": [
            {"name": "a", "n": 1, "labels": {"x.io/y": "z"}}, {"name": "b", "n": 20, "inner": {"name": "c"}},
        ]});
        for (template, expected) in [
            ("kind is {.kind}", "kind is List"),
            ("{.items[*].name}|{..name}|{.items[-1].name}|{.items[:1].name}", "a b|a b c|b|a"),
            (r#"{range .items[*]}{.name}={.n}{"\n"}{end}"#, "a=1\nb=20\n"),
            (r#"{.items[?(@.name=="b")].n} {.items[?(@.n<3)].name} {.items[?(@.inner)].name}"#, "20 a b"),
            (r"{.items[0].labels.x\.io/y} {.items[0].labels['x\.io/y']} {.items[0]['name','n']}", "z z a 1"),
            ("{.items[1].inner}{.missing}{.items[-5]}{.items[5]}", r#"{"name":"c"}"#),
        ] {
            assert_eq!(Template::parse(template).unwrap().render(&list), expected, "{template}");
        }
        for broken in ["{.a", "{.a[}", "{.a[x]}", "{end}"] {
            assert!(Template::parse(broken).is_err(), "{broken}");
        }
    }
}
