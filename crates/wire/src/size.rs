//! The memory that JSON takes once it is parsed, which can be a hundred times its size.

/// The text itself, its strings, and the copies that are made on the way to a backend.
const COPIES_OF_TEXT: usize = 4;
/// A parsed value, and its copy.
const BYTES_PER_VALUE: usize = 2 * size_of::<serde_json::Value>();

/// The least that [`parsed_bytes`] can be for a text of this length.
pub fn least_parsed_bytes(length: usize) -> usize {
    length * COPIES_OF_TEXT
}

/// An estimate of the most that is held at once while `json` is parsed and translated.
pub fn parsed_bytes(json: &[u8]) -> usize {
    let (mut values, mut is_in_string, mut is_escaped) = (0, false, false);
    for &byte in json {
        // A list or an object that is not empty makes room for four values.
        values += match byte {
            _ if is_in_string => 0,
            b',' | b':' => 1,
            b'[' | b'{' => 3,
            _ => 0,
        };
        is_in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
    }
    least_parsed_bytes(json.len()) + values * BYTES_PER_VALUE
}
