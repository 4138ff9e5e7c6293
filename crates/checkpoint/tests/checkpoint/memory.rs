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
