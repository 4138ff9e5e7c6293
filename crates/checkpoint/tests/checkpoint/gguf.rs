//! Small GGUF headers that would take much time or memory to read, or would make the tokenizer panic.

use std::fs;

use aloft_checkpoint::{Hub, Manifest};
use aloft_testkit::fixture;
use aloft_types::Source;

/// The bytes to find, and those to put in their place.
type Edit = (Vec<u8>, Vec<u8>);

fn refusal(model: &str, edits: &[Edit]) -> String {
    let mut bytes = fs::read(fixture(&format!("models/{model}-gguf/model.gguf"))).unwrap();
    for (old, new) in edits {
        let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
        bytes.splice(at..at + old.len(), new.iter().copied());
    }
    // A longer header moves the tensors, and some edits make one larger.
    bytes.resize(1 << 20, 0);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.gguf");
    fs::write(&path, bytes).unwrap();
    Manifest::of(&Source::Gguf(path), &Hub::from_env()).err().expect("it should be refused").to_string()
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn renamed(old: &str, new: &str) -> Edit {
    (string(old), string(new))
}

/// A tensor's name and its sizes, innermost first.
fn tensor(name: &str, sizes: &[u64]) -> Vec<u8> {
    let bytes: Vec<u8> = sizes.iter().flat_map(|size| size.to_le_bytes()).collect();
    [&string(name)[..], &(sizes.len() as u32).to_le_bytes(), &bytes].concat()
}

#[test]
fn a_header_cannot_stand_for_far_more_than_its_size() {
    let (experts, factors) = ("blk.0.ffn_down_exps.weight", "rope_freqs.weight");
    for (model, edit, complaint) in [
        ("qwen3_moe", (tensor(experts, &[8, 32, 5]), tensor(experts, &[1, 1, 327_680])), "tensors in all"),
        ("qwen3_moe", renamed(experts, &experts.replace('0', &"0".repeat(4_000))), "a tensor's name is over"),
        ("llama", (tensor(factors, &[4]), tensor(factors, &[1 << 20])), "no head has 1048576 rope factors"),
        ("llama", renamed("<unk>", &"a".repeat(200_000)), "a piece is over"),
    ] {
        let refusal = refusal(model, &[edit]);
        assert!(refusal.contains(complaint), "{refusal}");
    }
}

#[test]
fn a_merge_that_makes_no_token_is_refused() {
    let model = |name| [&string("tokenizer.ggml.model")[..], &8_u32.to_le_bytes(), &string(name)].concat();
    // A list of one string takes the place of a key that aloft does not read.
    let merges =
        [&string("tokenizer.ggml.merges")[..], &[9, 0, 0, 0, 8, 0, 0, 0], &1_u64.to_le_bytes(), &string("<s> </s>")];
    let unused = [&string("llama.attention.value_length")[..], &[4, 0, 0, 0], &8_u32.to_le_bytes()];
    let refusal = refusal("llama", &[(model("llama"), model("gpt2")), (unused.concat(), merges.concat())]);
    assert!(refusal.contains("merge 0 makes no token"), "{refusal}");
}
