//! The start of a GGUF file: its metadata, and where each tensor is.

use std::io::{self, BufReader, Read, Take};

use serde_json::{Map, Value};

/// Ten times that of the largest vocabularies.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_ITEMS: u64 = 1 << 22;
const MAX_DIMENSION: u64 = 1 << 20;
const DEFAULT_ALIGNMENT: u64 = 32;

pub struct Header {
    pub metadata: Value,
    pub tensors: Vec<TensorInfo>,
    pub data_start: u64,
}

pub struct TensorInfo {
    pub name: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub ggml_type: u32,
    /// From `data_start`.
    pub offset: u64,
}

impl Header {
    pub fn read(file: impl Read) -> Result<Self, String> {
        Reader { bytes: BufReader::new(file).take(MAX_HEADER_BYTES), items: 0 }.header().map_err(|error| {
            match error.kind() {
                io::ErrorKind::UnexpectedEof => "it is truncated or damaged: its header does not end".into(),
                _ => error.to_string(),
            }
        })
    }
}

struct Reader<R> {
    bytes: Take<BufReader<R>>,
    /// Each takes more memory here than in the file, so they are counted too.
    items: u64,
}

impl<R: Read> Reader<R> {
    fn header(&mut self) -> io::Result<Header> {
        if &self.array()? != b"GGUF" {
            return Err(io::Error::other("it is not a GGUF file"));
        }
        match self.u32()? {
            2 | 3 => {}
            version => {
                return Err(io::Error::other(format!(
                    "it is GGUF version {version}; aloft reads 2 and 3, little-endian"
                )));
            }
        }
        let (tensors, keys) = (self.count()?, self.count()?);
        let mut metadata = Map::new();
        for _ in 0..keys {
            let (key, kind) = (self.string()?, self.u32()?);
            metadata.insert(key, if kind == 9 { self.list()? } else { self.scalar(kind)? });
        }
        let tensors = (0..tensors).map(|_| self.tensor()).collect::<io::Result<_>>()?;
        let alignment = metadata.get("general.alignment").and_then(Value::as_u64).unwrap_or(DEFAULT_ALIGNMENT);
        let data_start = (MAX_HEADER_BYTES - self.bytes.limit()).checked_next_multiple_of(alignment);
        Ok(Header {
            metadata: metadata.into(),
            tensors,
            data_start: data_start.ok_or_else(|| damaged("its alignment"))?,
        })
    }

    fn tensor(&mut self) -> io::Result<TensorInfo> {
        let (name, dimensions) = (self.string()?, self.u32()?);
        let sizes = (0..dimensions.min(4)).map(|_| self.u64()).collect::<io::Result<Vec<_>>>()?;
        if !(1..=3).contains(&dimensions) || sizes.iter().any(|size| !(1..=MAX_DIMENSION).contains(size)) {
            return Err(damaged(&format!("the shape of {name:?}")));
        }
        let shape = sizes.into_iter().rev().map(|size| size as usize).collect();
        Ok(TensorInfo { name, shape, ggml_type: self.u32()?, offset: self.u64()? })
    }

    fn list(&mut self) -> io::Result<Value> {
        let kind = self.u32()?;
        (0..self.count()?).map(|_| self.scalar(kind)).collect()
    }

    fn scalar(&mut self, kind: u32) -> io::Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            7 => (self.array()? != [0]).into(),
            8 => self.string()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            _ => return Err(damaged("the type of a value")),
        })
    }

    fn string(&mut self) -> io::Result<String> {
        let (length, mut bytes) = (self.u64()?, Vec::new());
        if self.bytes.by_ref().take(length).read_to_end(&mut bytes)? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn count(&mut self) -> io::Result<u64> {
        let count = self.u64()?;
        self.items = self.items.saturating_add(count);
        if self.items > MAX_ITEMS { Err(damaged("the length of a list")) } else { Ok(count) }
    }

    fn u32(&mut self) -> io::Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> io::Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn array<const LENGTH: usize>(&mut self) -> io::Result<[u8; LENGTH]> {
        let mut bytes = [0; LENGTH];
        self.bytes.read_exact(&mut bytes).map(|()| bytes)
    }
}

fn damaged(what: &str) -> io::Error {
    io::Error::other(format!("its header is damaged: {what} cannot be right"))
}
