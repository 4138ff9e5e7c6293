//! What a model's tensors add to what its config says, and whether the two agree.

use std::collections::HashSet;

use crate::architecture::{EMBEDDING, HEAD};
use crate::tensors::{Method, Scheme};
use crate::{Architecture, Body, Error, Role, Tensors};

impl Architecture {
    /// Until the tensors are at hand, a quantized model is taken to have quantized what such models usually have.
    pub(crate) fn expect_quantization(&mut self, scheme: Option<Scheme>) {
        self.storage.scheme = scheme;
        let Some(scheme) = scheme else { return };
        for linear in self.linears_mut() {
            let part = if scheme.method == Method::Mxfp4 { ".experts." } else { ".layers." };
            if linear.name().contains(part) {
                linear.stored = scheme.likely_encoding();
            }
        }
    }

    /// Notes how each matrix is stored.
    pub(crate) fn note_encodings(&mut self, tensors: &Tensors) -> Result<(), Error> {
        for linear in self.linears_mut().into_iter().filter(|linear| linear.role != Role::Exact) {
            linear.stored = tensors.encoding(linear.weights())?;
        }
        Ok(())
    }

    /// As in transformers, an output matrix that differs from the embedding is used, though the config ties the two.
    pub(crate) fn note_own_head(&mut self, tensors: &Tensors) -> Result<(), Error> {
        let [head, embedding] = [HEAD, EMBEDDING].map(|name| format!("{name}.weight"));
        let is_tied = matches!(&self.body, Body::Decoder(decoder) if decoder.head.is_none());
        if is_tied
            && tensors.shape(&head).is_some()
            && !tensors.are_equal([&head, &embedding], &[self.vocabulary, self.hidden])?
        {
            self.untie();
        }
        Ok(())
    }

    pub(crate) fn check_against(&self, tensors: &Tensors) -> Result<(), Error> {
        let needed = self.tensors();
        for (name, shape) in &needed {
            tensors.get(name, shape)?;
        }
        let Some(unread) = &self.storage.unread else { return Ok(()) };
        let head = format!("{HEAD}.weight");
        let known: HashSet<&str> = needed.iter().map(|(name, _)| name.as_str()).chain([head.as_str()]).collect();
        tensors.refuse_unknown(&known, unread)
    }
}
