use aloft_checkpoint::{Allotment, Architecture, Demand, DoesNotFit};
use aloft_fleet::allot;
use aloft_testkit::tiny;
use aloft_types::memory::DeviceSize;
use aloft_types::{BatchSettings, KvPrecision, Precision};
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

fn on_cpu(demands: &[Demand<'_>], memory_bytes: u64) -> Result<Vec<Allotment>, DoesNotFit> {
    allot(demands, DeviceSize { memory_bytes, is_gpu: false })
}

fn demand(architecture: &Architecture) -> Demand<'_> {
    Demand {
        name: "m",
        architecture,
        precision: Precision::Q8,
        kv_precision: KvPrecision::Auto,
        context: None,
        kv_bytes: None,
        draft: None,
        adapter_bytes: 0,
        batch: BatchSettings::default(),
    }
}

#[test]
fn spare_memory_becomes_kv_cache_and_sets_the_default_context() {
    let architecture = architecture();
    let fixed = Demand { kv_bytes: Some(100 * MIB), ..demand(&architecture) };
    let given = on_cpu(&[demand(&architecture), fixed], 20 * GIB).unwrap();
    // 8.03 billion weights at 8.5 bits.
    assert_eq!(given[0].footprint.weights / 10_000_000, 853);
    let spare = 20 * GIB - given.iter().map(Allotment::total_bytes).sum::<u64>();
    assert!(spare < given[0].footprint.kv_page);
    assert_eq!((given[0].context, given[1].context), (given[0].kv_pages * 16, 784));
}

#[test]
fn a_model_that_does_not_fit_gets_the_numbers_and_settings_that_do_fit() {
    let architecture = architecture();
    let long = Demand { context: Some(131_072), ..demand(&architecture) };
    let error = on_cpu(&[long], 16 * GIB).unwrap_err();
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
    assert!(on_cpu(&[long], number_after("memory = \"") * MIB).is_ok());
    let with_context = |context| on_cpu(&[Demand { context: Some(context as usize), ..long }], 16 * GIB);
    assert!(with_context(number_after("context = ")).is_ok() && with_context(number_after("context = ") + 1).is_err());

    let full = Demand { precision: Precision::F32, ..demand(&architecture) };
    assert!(on_cpu(&[full], 12 * GIB).unwrap_err().remedy.contains("precision = \"q8\""));
    assert!(
        on_cpu(&[Demand { context: Some(200_000), ..long }], 900 * GIB)
            .unwrap_err()
            .problem
            .contains("trained for 131072")
    );
    assert!(
        on_cpu(&[Demand { kv_bytes: Some(GIB), ..long }], 900 * GIB).unwrap_err().remedy.contains("context = 8032")
    );
}

#[test]
fn a_gpu_gets_the_largest_batch_that_leaves_the_model_its_context() {
    let architecture = architecture();
    let model = Demand { context: Some(32_768), ..demand(&architecture) };
    let limits_on = |is_gpu, demands: &[Demand<'_>], memory_bytes| {
        let given = allot(demands, DeviceSize { memory_bytes, is_gpu }).unwrap();
        assert!(given.iter().map(Allotment::total_bytes).sum::<u64>() <= memory_bytes);
        assert!(given.iter().all(|allotment| allotment.context == 32_768 && allotment.kv_pages * 16 >= 32_768));
        (given[0].batch.tokens, given[0].batch.sequences)
    };
    let limits = |demands: &[Demand<'_>], memory_bytes| limits_on(true, demands, memory_bytes);
    let footprint = on_cpu(&[model], 72 * GIB).unwrap()[0].footprint;
    let least = footprint.weights + footprint.scratch + 2_048 * footprint.kv_page;

    assert_eq!(limits_on(false, &[model], 72 * GIB), (256, 64));
    assert_eq!(limits(&[model], 72 * GIB), (8_192, 512));
    assert_eq!(limits(&[model], 20 * GIB), (2_048, 256));
    assert_eq!(limits(&[model], least + 300 * MIB), (1_024, 128));
    assert_eq!(limits(&[model], least), (256, 64));
    assert_eq!(limits(&[model; 2], 2 * least + 600 * MIB), (1_024, 128));
    assert_eq!(limits(&[Demand { precision: Precision::F32, ..model }], 72 * GIB), (256, 64));
    let set = |tokens, sequences| [Demand { batch: BatchSettings { tokens, sequences }, ..model }];
    assert_eq!(limits(&set(Some(100), None), 72 * GIB), (100, 100));
    assert_eq!(limits(&set(None, Some(512)), least + 100 * MIB), (512, 512));
    assert_eq!(limits(&set(None, Some(8)), 72 * GIB), (8_192, 8));
}
