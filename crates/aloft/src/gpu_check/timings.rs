//! Products and attention alone, in the shapes of Llama-3-8B, with each of their kernels.

use std::ops::Range;

use aloft_kernels::gpu::{Gpu, Matrix, Variant};
use aloft_kernels::{Cpu, Heads, MatrixSource, Rows};
use aloft_models::gpu::Operation;
use aloft_types::Named;
use aloft_types::arithmetic::Encoding;
use anyhow::Result;
use serde_json::{Value, json};

pub const HEADS: Heads = Heads { query: 32, kv: 8, dim: 128 };
/// The sequences, the tokens that each has in the step, and its context.
pub const ATTENTION_CASES: [[usize; 3]; 5] =
    [[8, 1_024, 1_024], [1, 8_192, 8_192], [1, 1, 32_768], [64, 1, 2_048], [256, 1, 512]];
/// The rows and the inputs of the MLP's two matrices, which are four fifths of a layer.
const MATRICES: [(usize, usize); 2] = [(28_672, 4_096), (4_096, 14_336)];
const PRODUCT_TOKENS: [usize; 8] = [1, 16, 64, 128, 256, 512, 1_024, 4_096];
/// Of each matrix. Together they are more than a GPU's L2 holds.
const COPIES: usize = 3;

type Publish<'a> = &'a dyn Fn(Value) -> Result<()>;

pub fn attention(gpu: &Gpu, publish: Publish<'_>) -> Result<()> {
    for [sequences, tokens, context] in ATTENTION_CASES {
        let (case, variants): (_, &[_]) = match tokens {
            1 => (format!("decode of {sequences} × {context}"), &[Variant::DecodeSplit]),
            _ => (format!("prefill of {sequences} × {tokens}"), &[Variant::PrefillWgmma, Variant::PrefillMma]),
        };
        for (index, (kernel, gpu)) in each_alone(gpu, variants).into_iter().enumerate() {
            let seconds = gpu.time_attention(HEADS, sequences, tokens, context)?.as_secs_f64();
            publish(json!({ "attention": [{
                "case": case, "kernel": kernel, "is_chosen": index == 0, "seconds": seconds,
                "sequences": sequences, "tokens": tokens, "context": context,
            }] }))?;
        }
    }
    Ok(())
}

/// A variant is used only for the numbers of tokens that it is for, so for the others its time is the simple kernels'.
pub fn products(gpu: &Gpu, cpu: &Cpu, publish: Publish<'_>) -> Result<()> {
    for (rows, inputs) in MATRICES {
        let row: Vec<f32> = (0..inputs).map(|_| fastrand::f32() - 0.5).collect();
        let read = |rows: Range<usize>| Ok(Rows::Values(row.repeat(rows.len())));
        let upload = |encoding| -> Result<Vec<Matrix>> {
            let source =
                MatrixSource { rows, inputs, encoding, activation: None, gated: false, bias: None, read: &read };
            (0..COPIES).map(|_| Ok(gpu.upload(cpu, &source)?)).collect()
        };
        let dense = upload(Encoding::Bf16)?;
        let quantized = upload(Encoding::Q8)?;
        for tokens in PRODUCT_TOKENS {
            let mut seconds = json!({ "bf16": gpu.time_product(&dense, tokens)?.as_secs_f64() });
            for (kernel, gpu) in each_alone(gpu, &[Variant::ProductWgmma, Variant::ProductMma]) {
                seconds[format!("q8 {kernel}")] = gpu.time_product(&quantized, tokens)?.as_secs_f64().into();
            }
            publish(json!({ "products": [{ "rows": rows, "inputs": inputs, "tokens": tokens, "seconds": seconds }] }))?;
        }
    }
    Ok(())
}

/// The GPU with each of the `variants` that it uses, and then with none. The first is what a worker would run.
fn each_alone(gpu: &Gpu, variants: &[Variant]) -> Vec<(&'static str, Gpu)> {
    let used = variants.iter().filter(|&&variant| gpu.uses(variant));
    let alone = used.map(|&variant| (Operation::Variant(variant).name(), gpu.keeping(|other| other == variant)));
    alone.chain([("simple", gpu.keeping(|_| false))]).collect()
}
