//! Reading tensors from safetensors files, whole or sharded.
//!
//! Files are read in pieces, not mapped, so that the stored weights never count as resident memory.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use half::f16;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use crate::{Error, read_json, unreadable};

pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Tensors {
    shards: BTreeMap<String, Shard>,
    /// `None` when there is one file.
    index: Option<Index>,
    folder: PathBuf,
}

#[derive(Deserialize)]
pub(crate) struct Index {
    weight_map: HashMap<String, String>,
}

struct Shard {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

pub struct StoredTensor<'a> {
    shard: &'a Shard,
    info: &'a TensorInfo,
}

impl Index {
    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let index: Self = read_json(path)?;
        match index.weight_map.values().find(|&name| Path::new(name).file_name() != Some(name.as_ref())) {
            Some(name) => Err(Error::file(path, format!("the shard {name:?} is not a file beside the index"))),
            None => Ok(index),
        }
    }

    pub(crate) fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}

impl Tensors {
    /// Where there is an index, only the files that it names are read.
    pub(crate) fn open(folder: &Path) -> Result<Self, Error> {
        let index_path = folder.join(INDEX);
        let index = index_path.exists().then(|| Index::read(&index_path)).transpose()?;
        let names = index.as_ref().map_or(BTreeSet::from([WEIGHTS]), Index::shards);
        let shards = names.into_iter().map(|name| Ok((name.to_owned(), Shard::open(folder.join(name))?)));
        Ok(Self { shards: shards.collect::<Result<_, Error>>()?, index, folder: folder.to_owned() })
    }

    pub fn get(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>, Error> {
        let missing = |path: &Path| Error::file(path, format!("it has no tensor `{name}`"));
        let shard = &self.shards[match &self.index {
            Some(index) => index.weight_map.get(name).ok_or_else(|| missing(&self.folder.join(INDEX)))?,
            None => WEIGHTS,
        }];
        let info = shard.header.info(name).ok_or_else(|| missing(&shard.path))?;
        let problem = if info.shape != shape {
            format!("`{name}` has shape {:?}, but config.json calls for {shape:?}", info.shape)
        } else if !matches!(info.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) {
            format!("`{name}` is stored as {:?}; aloft reads F32, F16 and BF16", info.dtype)
        } else {
            return Ok(StoredTensor { shard, info });
        };
        Err(Error::file(&shard.path, problem))
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.shards.values().map(|shard| shard.path.clone())
    }
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self, Error> {
        let file = File::open(&path).map_err(|error| unreadable(&path, &error))?;
        match Self::read_header(&file) {
            Ok((header, data_start)) => Ok(Self { path, file, header, data_start }),
            Err(problem) => Err(Error::file(&path, problem)),
        }
    }

    fn read_header(file: &File) -> Result<(Metadata, u64), Box<dyn std::error::Error>> {
        let size = file.metadata()?.len();
        let truncated = |needed: u64| format!("it is truncated: it has {size} bytes and needs {needed}");
        let mut length = [0; 8];
        file.read_exact_at(&mut length, 0).map_err(|_| truncated(8))?;
        if &length == b"version " {
            return Err("it is a Git LFS pointer, not weights; run `git lfs pull`".into());
        }
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER_BYTES {
            return Err("it is not a safetensors file".into());
        }
        let data_start = 8 + length;
        let mut header = vec![0; length as usize];
        file.read_exact_at(&mut header, 8).map_err(|_| truncated(data_start))?;
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|error| format!("its header is damaged: {error}"))?;
        let needed = data_start.saturating_add(header.data_len() as u64);
        if size < needed { Err(truncated(needed).into()) } else { Ok((header, data_start)) }
    }
}

impl StoredTensor<'_> {
    pub fn elements(&self) -> usize {
        self.info.shape.iter().product()
    }

    /// Fills `values` with the elements from `first` on.
    pub fn read(&self, first: usize, values: &mut [f32]) -> Result<(), Error> {
        assert!(first + values.len() <= self.elements());
        let width = self.info.dtype.bitsize() / 8;
        let mut bytes = vec![0; values.len() * width];
        let offset = self.shard.data_start + (self.info.data_offsets.0 + first * width) as u64;
        self.shard.file.read_exact_at(&mut bytes, offset).map_err(|error| Error::file(&self.shard.path, error))?;
        match self.info.dtype {
            Dtype::F32 => widen(&bytes, values, f32::from_le_bytes),
            Dtype::F16 => widen(&bytes, values, |stored| f16::from_le_bytes(stored).to_f32()),
            _ => widen(&bytes, values, |bf16| f32::from_bits(u32::from(u16::from_le_bytes(bf16)) << 16)),
        }
        Ok(())
    }

    pub fn to_vec(&self) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; self.elements()];
        self.read(0, &mut values).map(|()| values)
    }
}

fn widen<const WIDTH: usize>(bytes: &[u8], values: &mut [f32], convert: impl Fn([u8; WIDTH]) -> f32) {
    for (value, stored) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = convert(*stored);
    }
}
