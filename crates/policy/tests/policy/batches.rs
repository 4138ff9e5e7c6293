use aloft_policy::{BatchBacklog, RouteRequest, since};
use aloft_types::{HourlyRate, OffPeak, Priority, Tier, Window};
use jiff::Timestamp;
use jiff::civil::time;
use jiff::tz::TimeZone;

use crate::world::{Offer, SECOND, World, ask, offer, service};

const HOUR: usize = 3_600;
/// Of 20 tokens in and 20 out, on one machine.
const LINES_AN_HOUR: usize = 7_500;

/// The world starts at midnight in UTC, which is 01:00 in Berlin.
fn off_peak(start: i8, end: i8, max_usd: f64) -> OffPeak {
    let window = Window { days: [true; 7], start: time(start, 0, 0, 0), end: time(end, 0, 0, 0) };
    OffPeak {
        windows: vec![window],
        zone: TimeZone::get("Europe/Berlin").unwrap(),
        max_rate: HourlyRate::from_usd(max_usd).unwrap(),
    }
}

fn market(reserved: usize) -> Vec<Offer> {
    vec![
        offer("own", Tier::Reserved, 1.0, reserved),
        offer("spot", Tier::Spot, 1.0, 3),
        offer("dear", Tier::OnDemand, 3.0, 4),
    ]
}

/// For each second from the batch's start, the spot and the on-demand machines that there were.
struct Run {
    rented: Vec<[usize; 2]>,
    is_in_time: bool,
    reasons: Vec<String>,
}

impl Run {
    /// A batch is fed in as the gateway does it, beside `live` requests a second.
    fn of(offers: Vec<Offer>, off_peak: Option<OffPeak>, lines: usize, hours: usize, live: f64) -> Self {
        let mut world = World::new(offers, vec![service("m", 0)], None);
        let (known_at, window, mut unsent, mut rented) = (world.now, SECOND * (hours * HOUR) as u32, lines, Vec::new());
        let left = |world: &World, unsent: usize| unsent + world.lines_in_hand();
        world.run(hours * HOUR, |world| {
            let room = (80 * world.coverage(0).ready.max(1)).saturating_sub(world.lines_in_hand()).min(unsent);
            (0..room).for_each(|_| {
                _ = world.submit(RouteRequest { priority: Priority::Background, is_batch_line: true, ..ask(0, 20, 20) })
            });
            unsent -= room;
            let (lines, due) = (left(world, unsent), known_at + window);
            let tokens = lines as f64 * 20.0;
            let backlog = BatchBacklog {
                model: 0,
                workload: "w".into(),
                lines,
                input_tokens: tokens,
                output_tokens: tokens,
                guess: World::SPEED,
                known_at,
                due,
                window,
            };
            world.fleet.controller.set_backlogs((lines > 0).then_some(backlog).into_iter().collect(), off_peak.clone());
            world.offer_load(live);
            rented.push([world.count("spot"), world.count("dear")]);
        });
        let reasons = world.decided("launch").iter().map(|decision| decision.reason.clone()).collect();
        Self { rented, is_in_time: left(&world, unsent) == 0, reasons }
    }

    /// Spot, then on-demand.
    fn hours(&self) -> [f64; 2] {
        [0, 1].map(|tier| self.rented.iter().map(|counts| counts[tier]).sum::<usize>() as f64 / HOUR as f64)
    }

    fn rented_between(&self) -> [usize; 2] {
        let mut seconds =
            self.rented.iter().enumerate().filter(|(_, counts)| **counts != [0, 0]).map(|(second, _)| second);
        [seconds.next().unwrap(), seconds.next_back().unwrap()]
    }
}

#[test]
fn nothing_is_rented_for_a_batch_that_paid_for_machines_can_finish() {
    for (off_peak, lines) in [(Some(off_peak(0, 0, 9.0)), LINES_AN_HOUR * 3 / 4), (None, LINES_AN_HOUR * 3 / 2)] {
        let run = Run::of(market(1), off_peak, lines, 2, 0.0);
        assert!(run.is_in_time && run.hours() == [0.0, 0.0], "{:?}", run.reasons);
    }
}

#[test]
fn spot_is_rented_inside_the_window_and_given_up_as_it_closes() {
    // The window is from one hour in to two.
    let mut offers = market(0);
    offers[1].pool.max_machines = 1;
    let run = Run::of(offers, Some(off_peak(2, 3, 1.0)), LINES_AN_HOUR / 2, 4, 0.0);
    let [from, to] = run.rented_between();
    assert!(run.is_in_time && from + 5 >= HOUR && to < 2 * HOUR && run.hours()[1] == 0.0, "{from} {to}");
    assert!(run.reasons.iter().all(|reason| reason.contains("it is off-peak")));

    // With a machine of its own, the rest can wait for that.
    let mut offers = market(1);
    offers[1].pool.max_machines = 1;
    let run = Run::of(offers, Some(off_peak(1, 2, 1.0)), LINES_AN_HOUR * 4, 5, 0.0);
    assert!(run.is_in_time && run.rented_between()[1] <= HOUR + 15, "{:?}", run.rented_between());
}

#[test]
fn above_the_ceiling_or_with_no_window_a_machine_comes_only_when_the_deadline_needs_it() {
    for off_peak in [Some(off_peak(0, 0, 0.99)), None] {
        let run = Run::of(market(0), off_peak, LINES_AN_HOUR / 4, 2, 0.0);
        assert!(run.is_in_time && run.rented_between()[0] > HOUR && run.hours()[0] < 0.4, "{:?}", run.hours());
        assert!(
            run.reasons.len() == 1 && run.reasons[0].contains("would miss a completion window"),
            "{:?}",
            run.reasons
        );
    }
}

#[test]
fn a_deadline_is_kept_with_little_more_than_the_work_that_would_be_late() {
    let mut offers = market(1);
    offers[1].refuses = true;
    let run = Run::of(offers, Some(off_peak(0, 0, 1.0)), LINES_AN_HOUR * 3, 1, 0.0);
    assert!(run.is_in_time && (1.7..2.6).contains(&run.hours()[1]), "{:?}", run.hours());

    // Live traffic takes most of the paid-for machine.
    let run = Run::of(market(1), None, LINES_AN_HOUR * 3 / 4, 1, 1.0);
    assert!(run.is_in_time && run.hours()[0] > 0.0 && run.hours()[0] < 1.0, "{:?}", run.hours());
}

#[test]
fn windows_keep_to_the_wall_clock_across_midnight_and_daylight_saving() {
    let at = |text: &str| text.parse::<Timestamp>().unwrap();
    let mut nights = off_peak(22, 6, 1.0);
    let spans = nights.within(at("2027-03-27T02:00Z")..at("2027-03-28T12:00Z"));
    assert_eq!(
        spans,
        [at("2027-03-27T02:00Z")..at("2027-03-27T05:00Z"), at("2027-03-27T21:00Z")..at("2027-03-28T04:00Z")]
    );
    let days = [false, false, false, false, false, true, true];
    nights.windows.push(Window { days, start: time(0, 0, 0, 0), end: time(0, 0, 0, 0) });
    let weekend = nights.within(at("2027-03-26T12:00Z")..at("2027-03-29T12:00Z"));
    assert_eq!(weekend.iter().map(|span| since(span.start, span.end).as_secs() / 3_600).collect::<Vec<_>>(), [55]);
}
