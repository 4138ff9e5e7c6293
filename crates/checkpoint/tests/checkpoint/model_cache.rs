use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use aloft_checkpoint::ModelCache;
use tempfile::TempDir;

#[test]
fn the_entries_used_longest_ago_go_first_and_nothing_in_use_or_foreign_goes() {
    let folder = TempDir::new().unwrap();
    let cache = ModelCache::new(Some(folder.path().into()), Some(1_000));
    let foreign = [folder.path().join("models--org--name"), folder.path().join("0".repeat(32))];
    for folder in &foreign {
        fs::create_dir(folder).unwrap();
        fs::write(folder.join("weights"), [0; 5_000]).unwrap();
    }
    let add = |key: &str, hours_ago: u64| -> PathBuf {
        let (entry, _) = cache.entry(key, 0).unwrap();
        fs::write(entry.join("weights"), [0; 300]).unwrap();
        let used_at = SystemTime::now() - Duration::from_secs(hours_ago * 3_600);
        File::create(entry.with_extension("lock")).unwrap().set_modified(used_at).unwrap();
        entry
    };
    let entries = [add("older", 2), add("oldest", 3), add("in use", 0)];
    let kept = || entries.each_ref().map(|entry| entry.exists());

    assert!(cache.entry("new", 100).unwrap().1 && kept() == [true; 3]);
    assert!(cache.entry("new", 300).unwrap().1 && kept() == [true, false, true]);
    assert!(!cache.entry("new", 900).unwrap().1 && kept() == [false, false, true]);
    assert!(foreign.iter().all(|folder| folder.join("weights").exists()));
}
