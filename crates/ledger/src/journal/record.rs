//! A record is one line: a CRC-32 in hex, a space, and the JSON that the CRC covers.
//!
//! JSON has no bare newline, and each record has one of its own on both sides. So damage hides no other record, and no
//! client's text can pass for one.

const CHECKSUM_DIGITS: usize = 8;

pub fn encode(json: &[u8]) -> Vec<u8> {
    [format!("\n{:08x} ", crc32fast::hash(json)).as_bytes(), json, b"\n"].concat()
}

/// The JSON of each whole record, and how many bytes were in none.
pub fn decode(bytes: &[u8]) -> (Vec<&[u8]>, usize) {
    let (mut records, mut damaged_bytes) = (Vec::new(), 0);
    for line in bytes.split(|&byte| byte == b'\n') {
        match checked(line) {
            Some(json) => records.push(json),
            None => damaged_bytes += line.len(),
        }
    }
    (records, damaged_bytes)
}

fn checked(line: &[u8]) -> Option<&[u8]> {
    let (digits, rest) = line.split_at_checked(CHECKSUM_DIGITS)?;
    let checksum = u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?;
    rest.strip_prefix(b" ").filter(|json| !json.is_empty() && crc32fast::hash(json) == checksum)
}
