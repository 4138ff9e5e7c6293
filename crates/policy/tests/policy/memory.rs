use aloft_policy::memory::{Resident, share};
use aloft_types::memory::{BatchNeeds, DeviceSize, MemoryNeeds};
use aloft_types::{BatchLimits, Tier};

use crate::world::{World, ask, offer, service};

/// Its pages take a byte each.
fn needs(weights_bytes: u64, least_pages: usize, context_pages: usize) -> MemoryNeeds {
    let least_batch = BatchNeeds { limits: BatchLimits::default(), scratch_bytes: 0, most_pages: context_pages * 8 };
    let larger = BatchNeeds { scratch_bytes: 40, most_pages: context_pages * 16, ..least_batch };
    let gpu_batches = vec![(larger, 0)];
    MemoryNeeds {
        weights_bytes,
        kv_page_bytes: 1,
        kv_layout: Default::default(),
        least_pages,
        context_pages,
        least_batch,
        gpu_batches,
        is_encoder: false,
        engine: None,
    }
}

#[test]
fn shares_fit_cover_the_sequences_in_hand_and_waste_nothing() {
    for seed in 0..2_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let model = |_| needs(random.u64(..500), random.usize(1..20), random.usize(20..200));
        let models: Vec<_> = (0..1 + seed % 6).map(model).collect();
        let resident = |needs| Resident { needs, longest_sequence: random.usize(..2_000) };
        let residents: Vec<_> = models.iter().map(resident).collect();
        let least: u64 = residents.iter().map(|each| each.needs.least_bytes(each.longest_sequence)).sum();
        let device = DeviceSize { memory_bytes: least + random.u64(..3_000), is_gpu: random.bool() };

        let shares = share(&residents, device);
        let mut spare = device.memory_bytes;
        for (Resident { needs, longest_sequence }, share) in residents.iter().zip(&shares) {
            spare = spare.checked_sub(needs.bytes(*share)).unwrap_or_else(|| panic!("seed {seed}"));
            assert!(share.kv_pages >= needs.least_share(*longest_sequence).kv_pages, "seed {seed}");
        }
        assert!(spare == 0 || shares.iter().all(|share| share.kv_pages == share.batch.most_pages), "seed {seed}");
    }
}

#[test]
fn a_kv_cache_shrinks_for_a_load_and_grows_back_a_while_after_the_unload() {
    let mut owned = offer("owned", Tier::Reserved, 1.0, 1);
    (owned.memory_bytes, owned.models) = (500, vec![Some(needs(100, 10, 100)); 2]);
    let mut world = World::new(vec![owned], vec![service("kept", 1), service("guest", 0)], None);
    let pages = |world: &World| -> Vec<usize> {
        world.fleet.controller.machine("owned-0").unwrap().shares().map(|(_, share)| share.kv_pages).collect()
    };
    let mut history = vec![pages(&world)];
    world.submit(ask(1, 5, 5));
    world.run(90, |world| history.push(pages(world)));
    let waited = history.iter().filter(|pages| **pages == [150]).count();
    history.dedup();
    assert_eq!((history, waited), (vec![vec![400], vec![150, 150], vec![150], vec![400]], 10));
}

#[test]
fn long_prompts_that_do_not_fit_together_each_run_once_in_the_order_of_their_arrival() {
    // First the two models still fit together at their least, and then they do not.
    for (weights_bytes, order) in [(10, [0, 1]), (10, [1, 0]), (100, [0, 1]), (100, [1, 0])] {
        let mut owned = offer("owned", Tier::Reserved, 1.0, 1);
        (owned.memory_bytes, owned.models) = (330, vec![Some(needs(weights_bytes, 10, 200)); 2]);
        let mut world = World::new(vec![owned], vec![service("a", 0), service("b", 0)], None);
        (0..2).for_each(|model| _ = world.submit(ask(model, 5, 5)));
        world.run(10, |_| ());
        // Each prefill takes 36 s, which is several turns.
        for model in order {
            world.submit(ask(model, 3_100, 5));
            world.run(1, |_| ());
        }
        let second = world.requests[1].id;
        world.run(45, |_| ());
        assert_eq!((world.answered, world.requests[0].id), (3, second));
        world.run(45, |_| ());
        assert_eq!(world.answered, 4);
    }
}
