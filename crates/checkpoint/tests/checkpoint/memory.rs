use aloft_checkpoint::{Allotment, Architecture, Demand, Footprint, Load, allot};
use aloft_testkit::tiny;
use aloft_types::{BatchLimits, BatchSettings, KvPrecision, Precision};
use bytesize::{GIB, MIB};
use serde_json::json;

/// Llama 3.1 8B.
fn architecture() -> Architecture {
    Architecture::from_config(tiny::config(&json!({
        "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    })))
    .unwrap()
}

fn demand(architecture: &Architecture) -> Demand<'_> {
    Demand {
        name: "m",
        architecture,
        precision: Precision::Q8,
        kv_precision: KvPrecision::Auto,
        context: None,
        kv_bytes: None,
        batch: BatchSettings::default(),
        is_on_gpu: false,
    }
}

#[test]
fn spare_memory_becomes_kv_cache_and_sets_the_default_context() {
    let architecture = architecture();
    let fixed = Demand { kv_bytes: Some(100 * MIB), ..demand(&architecture) };
    let given = allot(&[demand(&architecture), fixed], 20 * GIB).unwrap();
    // 8.03 billion weights at 8.5 bits.
    assert_eq!(given[0].footprint.weights / 10_000_000, 853);
    let spare = 20 * GIB - given.iter().map(Allotment::total_bytes).sum::<u64>();
    assert!(spare < given[0].footprint.kv_page);
    assert_eq!((given[0].context, given[1].context), (given[0].kv_pages * 16, 784));
}

#[test]
fn a_misfit_gives_the_numbers_and_settings_that_do_fit() {
    let architecture = architecture();
    let long = Demand { context: Some(131_072), ..demand(&architecture) };
    let error = allot(&[long], 16 * GIB).unwrap_err();
    assert!(error.problem.contains("16.0 GiB") && error.problem.contains("weights 7.9 GiB"), "{error}");
    let number_after = |text: &str| -> u64 {
        error
            .remedy
            .split_once(text)
            .unwrap()
            .1
            .split(|letter: char| !letter.is_ascii_digit())
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    assert!(allot(&[long], number_after("memory = \"") * MIB).is_ok());
    let with_context = |context| allot(&[Demand { context: Some(context as usize), ..long }], 16 * GIB);
    assert!(with_context(number_after("context = ")).is_ok() && with_context(number_after("context = ") + 1).is_err());

    let full = Demand { precision: Precision::F32, ..demand(&architecture) };
    assert!(allot(&[full], 12 * GIB).unwrap_err().remedy.contains("precision = \"q8\""));
    assert!(
        allot(&[Demand { context: Some(200_000), ..long }], 900 * GIB)
            .unwrap_err()
            .problem
            .contains("trained for 131072")
    );
    assert!(allot(&[Demand { kv_bytes: Some(GIB), ..long }], 900 * GIB).unwrap_err().remedy.contains("context = 8032"));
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

#[test]
fn a_gpu_gets_the_largest_batch_that_leaves_the_model_its_context() {
    let architecture = architecture();
    let on_cpu = Demand { context: Some(32_768), ..demand(&architecture) };
    let on_gpu = Demand { is_on_gpu: true, ..on_cpu };
    let limits = |demands: &[Demand<'_>], budget| {
        let given = allot(demands, budget).unwrap();
        assert!(given.iter().map(Allotment::total_bytes).sum::<u64>() <= budget);
        assert!(given.iter().all(|allotment| allotment.context == 32_768 && allotment.kv_pages * 16 >= 32_768));
        (given[0].batch.tokens, given[0].batch.sequences)
    };
    let footprint = allot(&[on_cpu], 72 * GIB).unwrap()[0].footprint;
    let least = footprint.weights + footprint.scratch + 2_048 * footprint.kv_page;

    assert_eq!(limits(&[on_cpu], 72 * GIB), (256, 64));
    assert_eq!(limits(&[on_gpu], 72 * GIB), (8_192, 512));
    assert_eq!(limits(&[on_gpu], 20 * GIB), (2_048, 256));
    assert_eq!(limits(&[on_gpu], least + 300 * MIB), (1_024, 128));
    assert_eq!(limits(&[on_gpu], least), (256, 64));
    assert_eq!(limits(&[on_gpu; 2], 2 * least + 600 * MIB), (1_024, 128));
    assert_eq!(limits(&[Demand { precision: Precision::F32, ..on_gpu }], 72 * GIB), (256, 64));
    let set = |tokens, sequences| [Demand { batch: BatchSettings { tokens, sequences }, ..on_gpu }];
    assert_eq!(limits(&set(Some(100), None), 72 * GIB), (100, 100));
    assert_eq!(limits(&set(None, Some(512)), least + 100 * MIB), (512, 512));
    assert_eq!(limits(&set(None, Some(8)), 72 * GIB), (8_192, 8));
}
