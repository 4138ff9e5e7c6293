/// Passes text on as soon as it cannot be part of a stop string.
#[derive(Default)]
pub struct StopScanner {
    stops: Vec<String>,
    /// The stop string that is found is passed on too.
    keeps_stop: bool,
    held: String,
}

impl StopScanner {
    pub fn new(stops: Vec<String>, keeps_stop: bool) -> Self {
        Self { stops, keeps_stop, held: String::new() }
    }

    /// The text that is now safe to send, and which stop string ends it, if one does.
    pub fn push(&mut self, text: &str) -> (String, Option<usize>) {
        self.held.push_str(text);
        let found = self.stops.iter().enumerate().filter_map(|(which, stop)| Some((self.held.find(stop)?, which)));
        if let Some((at, which)) = found.min() {
            self.held.truncate(if self.keeps_stop { at + self.stops[which].len() } else { at });
            return (self.flush(), Some(which));
        }
        let may_start_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_start_stop).unwrap_or(self.held.len());
        (self.held.drain(..safe).collect(), None)
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sends_exactly_the_text_before_the_first_stop() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut word =
            |longest| (0..random.usize(1..=longest)).map(|_| ['a', 'b', 'é'][random.usize(..3)]).collect::<String>();
        for _ in 0..5_000 {
            let stops = vec![word(5) + "b", word(3) + "éa"];
            let mut scanner = StopScanner::new(stops.clone(), false);
            let mut whole = String::new();
            let mut sent = String::new();
            let stopped = (0..6).any(|_| {
                let piece = word(3);
                let (text, stopped) = scanner.push(&piece);
                whole += &piece;
                sent += &text;
                stopped.is_some()
            });
            let first_stop = stops.iter().filter_map(|stop| whole.find(stop)).min();
            assert_eq!(stopped, first_stop.is_some());
            assert_eq!(sent + &scanner.flush(), whole[..first_stop.unwrap_or(whole.len())]);
        }
    }
}
