use aloft_checkpoint::{Architecture, Footprint, Load};
use aloft_testkit::tiny;
use aloft_types::{BatchLimits, KvPrecision, Precision};
use bytesize::GIB;
use serde_json::json;

/// Llama 3.1 8B.
fn architecture() -> Architecture {
    Architecture::from_config(tiny::config(&json!({
        "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    })))
    .unwrap()
}

#[test]
fn q4_takes_at_most_five_and_a_half_bits_however_much_of_a_model_is_its_vocabulary() {
    for (layers, tied) in [(1, true), (8, true), (30, true), (30, false), (90, true)] {
        let sizes = json!({
            "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": layers,
            "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": tied,
        });
        let architecture = Architecture::from_config(tiny::config(&sizes)).unwrap();
        let bits =
            Footprint::of(&architecture, Precision::Q4, KvPrecision::Auto, BatchLimits::default()).weights as f64 * 8.0
                / architecture.parameters() as f64;
        assert!((5.0..=5.5).contains(&bits), "{bits} with {sizes}");
    }
}

#[test]
fn the_nearest_settings_fit_and_could_not_be_any_nearer() {
    let architecture = architecture();
    let asked = Load {
        precision: Precision::Bf16,
        kv_precision: KvPrecision::Auto,
        context: 8192,
        concurrency: 8,
        batch: BatchLimits::default(),
    };
    let total = |load: Load| load.estimate(&architecture).total();
    let [lower, fewer, shorter] = asked.nearest(&architecture, 22 * GIB)[..] else { panic!() };
    assert!(
        [lower, fewer, shorter].into_iter().all(|load| total(load) <= 22 * GIB) && lower.precision == Precision::Q8
    );
    assert!(total(Load { concurrency: fewer.concurrency + 1, ..fewer }) > 22 * GIB);
    assert!(total(Load { context: shorter.context + 16, ..shorter }) > 22 * GIB);

    assert_eq!(asked.nearest(&architecture, 7 * GIB), [Load { precision: Precision::Q4, concurrency: 1, ..asked }]);
    assert_eq!(asked.nearest(&architecture, 4 * GIB), []);
}

fn kv_cache_gib(config: &serde_json::Value) -> f64 {
    let (precision, kv_precision, batch) = (Precision::Bf16, KvPrecision::Auto, BatchLimits::default());
    let load = Load { precision, kv_precision, context: 32_768, concurrency: 8, batch };
    load.estimate(&Architecture::from_config(tiny::config(config)).unwrap()).kv_cache as f64 / GIB as f64
}

#[test]
fn a_sliding_layer_counts_only_its_window_and_a_linear_one_only_its_states() {
    let gemma3_27b = json!({
        "model_type": "gemma3_text", "hidden_size": 5376, "num_hidden_layers": 62, "num_attention_heads": 32,
        "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024, "max_position_embeddings": 131_072,
    });
    let qwen35_9b = json!({
        "model_type": "qwen3_5_text", "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 16,
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 262_144,
    });
    // Without scales and padding, they come to these.
    for (config, least) in [(gemma3_27b, 23.25), (qwen35_9b, 8.0 + 0.78)] {
        assert!((least..least * 1.05).contains(&kv_cache_gib(&config)), "{}", kv_cache_gib(&config));
    }
}
