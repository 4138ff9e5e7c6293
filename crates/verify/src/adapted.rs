//! A model with an adapter on every sequence.

use std::path::Path;

use aloft_types::model::{Chunk, KvLayout, LoadedAdapter, Model, ModelError, Pass, Work};

pub struct Adapted {
    base: Box<dyn Model>,
    adapter: LoadedAdapter,
}

impl Adapted {
    pub fn new(base: Box<dyn Model>, folder: &Path) -> Result<Self, ModelError> {
        let adapter = base.adapter_loader().ok_or("this model takes no adapters")?(folder)?;
        Ok(Self { base, adapter })
    }
}

impl Model for Adapted {
    fn forward(
        &mut self,
        chunks: &[Chunk<'_>],
        emit: &mut dyn FnMut(&[f32]),
        interrupt: &mut dyn FnMut() -> bool,
    ) -> Result<Pass, ModelError> {
        let chunks = Vec::from_iter(chunks.iter().map(|chunk| Chunk { adapter: Some(&self.adapter), ..*chunk }));
        self.base.forward(&chunks, emit, interrupt)
    }

    fn resize_cache(&mut self, kv_pages: usize) -> Result<(), ModelError> {
        self.base.resize_cache(kv_pages)
    }

    fn work(&self) -> Work {
        self.base.work()
    }

    fn kv_layout(&self) -> KvLayout {
        self.base.kv_layout()
    }

    fn is_encoder(&self) -> bool {
        self.base.is_encoder()
    }
}
