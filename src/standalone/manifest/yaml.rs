//! YAML and JSON to values with line numbers, by kubectl's rules: YAML 1.1 scalars, merge keys in
//! the order written, and keys of any scalar type.

use std::collections::{HashMap, HashSet};

use base64::prelude::*;
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, StrInput, Tag};

use crate::standalone::object::Json;

const MAX_DEPTH: usize = 64;
/// How much memory one command's files may take once their aliases are expanded.
const MAX_EXPANDED: usize = 128 << 20;
const NODE_COST: usize = 64;
/// A map's first entry allocates room for eleven.
const MAP_COST: usize = 640;

/// Something wrong or doubtful at a line.
pub struct Remark {
    pub line: usize,
    pub message: String,
}

#[derive(Default)]
pub struct Parsed {
    pub value: Value,
    /// The line of each path, such as `spec.containers[0].name`. The document's own has the empty path.
    pub lines: HashMap<String, usize>,
    pub warnings: Vec<Remark>,
}

/// Reads every document of a file, and adds the memory that they take to `spent`.
pub fn parse(bytes: &[u8], spent: &mut usize) -> Result<Vec<Parsed>, Remark> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        let line = text.split('\u{fffd}').next().unwrap_or_default().matches('\n').count() + 1;
        return Err(Remark { line, message: format!("invalid {}: save the file as UTF-8", encoding.name()) });
    }
    // Files that were joined together each bring their own byte order mark.
    let text = text.replace("\n\u{feff}", "\n");
    if let Some(start) = text.find('\0') {
        let message = "a NUL byte: if this is UTF-16 without a byte order mark, save it as UTF-8".into();
        return Err(Remark { line: text[..start].matches('\n').count() + 1, message });
    }
    json_documents(&text, spent).map_or_else(|| Reader::new(&text, 0, spent).documents(), Ok)
}

/// A run of JSON objects is not YAML, so JSON is tried first, as kubectl does.
fn json_documents(text: &str, spent: &mut usize) -> Option<Vec<Parsed>> {
    // It counts what is inside strings too. The YAML reader then judges exactly.
    let at_most = text.matches('{').count() * MAP_COST + text.matches([',', '[']).count() * 2 * NODE_COST;
    (text.trim_start().starts_with('{') && *spent + at_most <= MAX_EXPANDED).then_some(())?;
    let mut with_lines = *spent;
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut documents, mut start, mut lines_before) = (Vec::new(), 0, 0);
    while let Some(value) = stream.next() {
        let source = &text[start..stream.byte_offset()];
        // The YAML reader supplies only the lines and the warnings.
        let located =
            Reader::new(source, lines_before, &mut with_lines).documents().ok().and_then(|mut found| found.pop());
        documents.push(Parsed {
            value: value.ok().filter(|value| depth(value) <= MAX_DEPTH)?,
            ..located.unwrap_or_default()
        });
        (start, lines_before) = (stream.byte_offset(), lines_before + source.matches('\n').count());
    }
    *spent = with_lines.max(*spent + at_most);
    Some(documents)
}

fn depth(value: &Value) -> usize {
    1 + value.items().iter().chain(value.entries().values()).map(depth).max().unwrap_or(0)
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    lines_before: usize,
    line: usize,
    /// Each anchor's value, with what it cost.
    anchors: HashMap<usize, (Value, usize)>,
    spent: &'a mut usize,
    document: Parsed,
}

impl<'a> Reader<'a> {
    fn new(text: &'a str, lines_before: usize, spent: &'a mut usize) -> Self {
        let parser = Parser::new_from_str(text);
        Self { parser, lines_before, line: 1, anchors: HashMap::new(), spent, document: Parsed::default() }
    }

    fn remark(&self, message: impl Into<String>) -> Remark {
        Remark { line: self.line, message: message.into() }
    }

    fn next(&mut self) -> Result<Event<'a>, Remark> {
        loop {
            match self.parser.next_event() {
                None => return Err(self.remark("the file ends too soon")),
                Some(Ok((Event::Comment { .. }, _))) => {}
                Some(Ok((event, span))) => {
                    self.line = self.lines_before + span.start.line();
                    return Ok(event);
                }
                Some(Err(error)) => {
                    return Err(Remark {
                        line: error.marker().line(),
                        message: format!("syntax error: {}", error.info()),
                    });
                }
            }
        }
    }

    fn documents(mut self) -> Result<Vec<Parsed>, Remark> {
        let mut documents = Vec::new();
        loop {
            match self.next()? {
                Event::StreamEnd { .. } => return Ok(documents),
                Event::DocumentStart { version: Some(_), .. } => {
                    return Err(self.remark("syntax error: Kubernetes takes no %YAML directive"));
                }
                Event::DocumentStart { .. } => {
                    self.anchors.clear();
                    self.spend(MAP_COST)?;
                    let first = self.next()?;
                    self.document.value = self.node(first, "", 0)?;
                    documents.push(std::mem::take(&mut self.document));
                }
                _ => {}
            }
        }
    }

    fn spend(&mut self, cost: usize) -> Result<(), Remark> {
        *self.spent += cost;
        match *self.spent > MAX_EXPANDED {
            true => Err(self.remark(format!("the input expands to more than the limit of {} MiB", MAX_EXPANDED >> 20))),
            false => Ok(()),
        }
    }

    fn node(&mut self, event: Event<'a>, path: &str, level: usize) -> Result<Value, Remark> {
        let too_deep = |reader: &Self| reader.remark(format!("nested deeper than the limit of {MAX_DEPTH} levels"));
        if level > MAX_DEPTH {
            return Err(too_deep(self));
        }
        let spent_before = *self.spent;
        self.spend(NODE_COST + path.len())?;
        self.document.lines.entry(path.into()).or_insert(self.line);
        let (value, anchor) = match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                self.spend(value.len())?;
                (scalar(&value, style.is_plain(), tag.as_deref()).map_err(|cause| self.remark(cause))?, anchor_id)
            }
            Event::SequenceStart { anchor_id, .. } => (self.sequence(path, level)?, anchor_id),
            Event::MappingStart { anchor_id, .. } => (self.mapping(path, level)?, anchor_id),
            Event::Alias { anchor_id, .. } => {
                let (value, cost) =
                    self.anchors.get(&anchor_id).cloned().ok_or_else(|| self.remark("unknown anchor"))?;
                self.spend(cost)?;
                return if level + depth(&value) > MAX_DEPTH { Err(too_deep(self)) } else { Ok(value) };
            }
            _ => return Err(self.remark("syntax error: expected a value")),
        };
        if anchor != 0 {
            let cost = *self.spent - spent_before;
            self.spend(cost)?;
            self.anchors.insert(anchor, (value.clone(), cost));
        }
        Ok(value)
    }

    fn sequence(&mut self, path: &str, level: usize) -> Result<Value, Remark> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd { .. } => return Ok(items.into()),
                event => items.push(self.node(event, &format!("{path}[{}]", items.len()), level + 1)?),
            }
        }
    }

    fn mapping(&mut self, path: &str, level: usize) -> Result<Value, Remark> {
        self.spend(MAP_COST)?;
        let (mut fields, mut written) = (Map::new(), HashSet::new());
        loop {
            let event = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                return Ok(fields.into());
            }
            let merges = event.scalar().is_some_and(|(text, style)| text == "<<" && style.is_plain());
            let key = match self.node(event, path, level + 1)? {
                Value::Null | Value::Array(_) | Value::Object(_) => {
                    return Err(
                        self.remark("a key must be text or a number; is this a template that was not rendered?")
                    );
                }
                key => key.plain(),
            };
            let inner = super::join(path, &key);
            if !merges && !written.insert(key.clone()) {
                self.document.warnings.push(self.remark(format!("{inner}: duplicate key; the last one wins")));
            }
            self.document.lines.insert(inner.clone(), self.line);
            let first = self.next()?;
            match self.node(first, &inner, level + 1)? {
                value if !merges => drop(fields.insert(key, value)),
                Value::Object(merged) => fields.extend(merged),
                Value::Array(maps) if maps.iter().all(Value::is_object) => {
                    maps.iter().rev().for_each(|map| fields.extend(map.entries().clone()));
                }
                _ => return Err(self.remark("<< needs a map or a list of maps")),
            }
        }
    }
}

fn scalar(text: &str, plain: bool, tag: Option<&Tag>) -> Result<Value, &'static str> {
    match tag.map(Tag::suffix) {
        Some("binary") => {
            let bytes = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>()).ok();
            return bytes
                .and_then(|bytes| String::from_utf8(bytes).ok())
                .map(Value::from)
                .ok_or("!!binary must be text in base64");
        }
        Some("int" | "float" | "bool" | "null") => {}
        None if plain => {}
        _ => return Ok(text.into()),
    }
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => false.into(),
        _ => number(text).unwrap_or_else(|| text.into()),
    })
}

fn number(text: &str) -> Option<Value> {
    text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)).then_some(())?;
    let text = text.replace('_', "");
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let prefixes = [("0x", 16), ("0X", 16), ("0o", 8), ("0O", 8), ("0b", 2), ("0B", 2), ("0", 8), ("", 10)];
    let (digits, radix) =
        prefixes.into_iter().find_map(|(prefix, radix)| Some((unsigned.strip_prefix(prefix)?, radix)))?;
    if let Some(whole) = i64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with(['+', '-'])) {
        return Some(if text.starts_with('-') { -whole } else { whole }.into());
    }
    let real = text.parse::<f64>().ok().filter(|real| real.is_finite())?;
    Some(if real.fract() == 0.0 && real.abs() < 1e18 { (real as i64).into() } else { real.into() })
}
