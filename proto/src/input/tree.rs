//! YAML text as a tree that remembers line numbers, and never guesses a scalar's type.

use std::collections::HashMap;
use std::sync::Arc;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use crate::limits;

/// Readers follow aliases by recursion. A chain of merges may well be deeper than anything that is written out.
const EXPANDED_NESTING: usize = 8 * limits::NESTING;
/// Readers copy what an alias stands for.
const EXPANDED_BYTES: usize = 4 * limits::FILE_BYTES;

#[derive(Debug)]
pub struct Node {
    pub line: usize,
    pub content: Content,
    size: Size,
}

/// With aliases expanded.
#[derive(Debug, Clone, Copy, Default)]
struct Size {
    values: usize,
    bytes: usize,
    depth: usize,
}

impl Size {
    const COLLECTION: Self = Self { values: 1, bytes: 0, depth: 0 };

    /// Text may be read as a list.
    fn of_text(text: &str) -> Self {
        Self { values: text.split(',').count(), bytes: text.len(), depth: 0 }
    }

    fn and(self, other: Self) -> Self {
        let (values, bytes) = (self.values + other.values, self.bytes + other.bytes);
        Self { values, bytes, depth: self.depth.max(other.depth) }
    }

    fn excess(self) -> Option<String> {
        if self.values > limits::VALUES_PER_FILE {
            Some(format!("more than the limit of {} values", limits::VALUES_PER_FILE))
        } else if self.bytes > EXPANDED_BYTES {
            Some(format!("its aliases expand to more than the limit of {} MiB", EXPANDED_BYTES >> 20))
        } else if self.depth > EXPANDED_NESTING {
            Some(format!("its aliases nest deeper than the limit of {EXPANDED_NESTING} levels"))
        } else {
            None
        }
    }
}

#[derive(Debug)]
pub enum Content {
    Null,
    Text(String),
    List(Vec<Arc<Node>>),
    /// Keys and values in turn.
    Map(Vec<Arc<Node>>),
}

struct Open {
    line: usize,
    anchor: usize,
    is_map: bool,
    children: Vec<Arc<Node>>,
}

/// The documents that are not empty, or the line and cause of a syntax error.
pub fn parse(text: &str) -> Result<Vec<Arc<Node>>, (usize, String)> {
    let (mut documents, mut open, mut anchors) = (Vec::new(), Vec::<Open>::new(), HashMap::new());
    let mut total = Size::default();
    for event in Parser::new_from_str(text) {
        let (event, span) =
            event.map_err(|error| (error.marker().line(), format!("not valid YAML: {}", error.info())))?;
        let line = span.start.line();
        let (node, anchor) = match event {
            Event::Scalar(text, style, anchor, _) => {
                let null =
                    style == ScalarStyle::Plain && matches!(&*text, "" | "~" | "null" | "Null" | "NULL");
                let size = Size::of_text(&text);
                let content = if null { Content::Null } else { Content::Text(text.into_owned()) };
                total = total.and(size);
                (Arc::new(Node { line, content, size }), anchor)
            }
            Event::Alias(anchor) => {
                let node: &Arc<Node> =
                    anchors.get(&anchor).ok_or((line, "an alias refers to itself".to_owned()))?;
                total = total.and(node.size);
                (node.clone(), 0)
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                if open.len() == limits::NESTING {
                    return Err((
                        line,
                        format!("nested deeper than the limit of {} levels", limits::NESTING),
                    ));
                }
                total = total.and(Size::COLLECTION);
                open.push(Open {
                    line,
                    anchor,
                    is_map: matches!(event, Event::MappingStart(..)),
                    children: Vec::new(),
                });
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(Open { line, anchor, is_map, children }) = open.pop() else { continue };
                let mut size = children.iter().map(|child| child.size).fold(Size::COLLECTION, Size::and);
                size.depth += 1;
                total.depth = total.depth.max(size.depth);
                let content = if is_map { Content::Map(children) } else { Content::List(children) };
                (Arc::new(Node { line, content, size }), anchor)
            }
            _ => continue,
        };
        if let Some(excess) = total.excess() {
            return Err((line, excess));
        }
        if anchor != 0 {
            anchors.insert(anchor, node.clone());
        }
        match open.last_mut() {
            Some(parent) => parent.children.push(node),
            None if matches!(node.content, Content::Null) => {}
            None => documents.push(node),
        }
    }
    Ok(documents)
}
