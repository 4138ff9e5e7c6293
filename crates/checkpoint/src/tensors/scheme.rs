//! What a config's `quantization_config` says of a checkpoint that is already quantized.

use aloft_types::arithmetic::Encoding;
use serde_json::Value;

use crate::error::needs_engine;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scheme {
    pub method: Method,
    /// Of each weight.
    pub bits: usize,
    pub is_symmetric: bool,
    /// GPTQ lists each input's group even where the groups are runs of inputs.
    pub may_reorder: bool,
    /// The rows and the inputs that share a scale, where both are more than one.
    pub block: Option<[usize; 2]>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Method {
    /// Its first format stores each zero point less one.
    Gptq {
        zero_offset: u8,
    },
    Awq,
    Fp8,
    Mxfp4,
    CompressedTensors,
}

impl Scheme {
    /// Activations are not quantized as the scheme says, but as aloft's own precision does.
    pub fn read(settings: &Value) -> Result<Option<Self>, String> {
        if settings.is_null() {
            return Ok(None);
        }
        let refuse = |key: &str, value: &Value| {
            needs_engine(&format!("its `quantization_config` has `{key}` {:.64}", value.to_string()))
        };
        let text = |key: &str| settings[key].as_str().map(str::to_lowercase);
        let (mut weights, mut bits_key) = (settings, "bits");
        let method = match text("quant_method").as_deref() {
            Some("gptq") => match text("checkpoint_format").or(text("format")).as_deref() {
                None | Some("gptq") => Method::Gptq { zero_offset: 1 },
                Some("gptq_v2") => Method::Gptq { zero_offset: 0 },
                Some(other) => return Err(refuse("checkpoint_format", &other.into())),
            },
            Some("awq") => match text("version").or(text("format")).as_deref() {
                None | Some("gemm") => Method::Awq,
                Some(other) => return Err(refuse("version", &other.into())),
            },
            Some("fp8") => Method::Fp8,
            Some("mxfp4") => Method::Mxfp4,
            Some("compressed-tensors") => {
                (weights, bits_key) =
                    (shared_weights(settings).map_err(|key| refuse(key, &settings[key]))?, "num_bits");
                Method::CompressedTensors
            }
            _ => return Err(refuse("quant_method", &settings["quant_method"])),
        };
        if settings["dynamic"].as_object().is_some_and(|rules| rules.keys().any(|rule| !rule.starts_with("-:"))) {
            return Err(refuse("dynamic", &settings["dynamic"]));
        }
        let bits = match (method, weights[bits_key].as_u64()) {
            (Method::Fp8, _) => 8,
            (Method::Mxfp4, _) | (_, Some(4)) => 4,
            (Method::Gptq { .. } | Method::CompressedTensors, Some(8)) => 8,
            _ => return Err(refuse(bits_key, &weights[bits_key])),
        };
        let block =
            [&settings["weight_block_size"], &weights["block_structure"]].into_iter().find(|sizes| sizes.is_array());
        let block = block
            .and_then(|sizes| serde_json::from_value(sizes.clone()).ok())
            .filter(|sizes: &[usize; 2]| !sizes.contains(&0));
        let is_symmetric = weights["sym"] != false && weights["symmetric"] != false;
        let keeps_runs =
            settings["desc_act"] == false || settings["static_groups"] == true || settings["group_size"] == -1;
        Ok(Some(Self { method, bits, is_symmetric, may_reorder: !keeps_runs, block }))
    }

    /// What is likely to hold its quantized matrices, before their files are at hand.
    pub fn likely_encoding(&self) -> Encoding {
        match self.method {
            Method::Mxfp4 => Encoding::Q5,
            Method::Gptq { .. } if self.may_reorder => Encoding::Q8,
            _ if self.bits == 4 => Encoding::Q4,
            _ => Encoding::Q8,
        }
    }
}

/// The settings for weights of compressed-tensors, whose groups of layers must agree on their bits. An error is a key.
fn shared_weights(settings: &Value) -> Result<&Value, &'static str> {
    let is_unused =
        |value: &Value| value.as_object().is_none_or(|fields| fields.is_empty() || value["format"] == "dense");
    if let Some(key) = ["sparsity_config", "transform_config"].into_iter().find(|&key| !is_unused(&settings[key])) {
        return Err(key);
    }
    let groups = settings["config_groups"].as_object().into_iter().flatten();
    let mut all = groups.map(|(_, group)| &group["weights"]).filter(|weights| !weights.is_null());
    let first = all.next().ok_or("config_groups")?;
    let agrees =
        |other: &Value| ["num_bits", "symmetric", "block_structure"].iter().all(|&key| other[key] == first[key]);
    if all.all(agrees) { Ok(first) } else { Err("config_groups") }
}
