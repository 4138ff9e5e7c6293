//! Finding where a JSON object ends, one byte at a time.

#[derive(Debug, Clone, Copy, Default)]
pub struct JsonScan {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

#[derive(Debug, PartialEq)]
pub enum Seen {
    /// An object has opened directly within the outermost.
    InnerObject,
    /// The outermost has closed.
    End,
    /// A tag has begun, so the model has left its JSON unfinished.
    Tag,
    Other,
}

impl JsonScan {
    /// Just after an opening brace.
    pub fn within_object() -> Self {
        Self { depth: 1, ..Self::default() }
    }

    pub fn see(&mut self, byte: u8) -> Seen {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = byte == b'\\',
            b'{' | b'[' => {
                self.depth += 1;
                if byte == b'{' && self.depth == 2 {
                    return Seen::InnerObject;
                }
            }
            b'}' | b']' if self.depth <= 1 => return Seen::End,
            b'}' | b']' => self.depth -= 1,
            b'<' => return Seen::Tag,
            _ => {}
        }
        Seen::Other
    }

    /// The length of the part of `text` that is within the object, if the object ends in it.
    pub fn end_in(&mut self, text: &str) -> Option<usize> {
        text.bytes().enumerate().find_map(|(at, byte)| match self.see(byte) {
            Seen::End => Some(at + 1),
            Seen::Tag => Some(at),
            Seen::InnerObject | Seen::Other => None,
        })
    }
}
