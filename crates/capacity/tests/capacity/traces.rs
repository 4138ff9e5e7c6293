use aloft_capacity::traffic::{read_demand, read_requests, read_spot};

use crate::from_file;

const HEADER: &str = "TIMESTAMP,ContextTokens,GeneratedTokens\n";

fn requests(content: impl AsRef<[u8]>) -> Result<Vec<(i64, usize, usize)>, String> {
    let specs = from_file(content, read_requests)?;
    Ok(specs.iter().map(|spec| ((spec.due * 1e3).round() as i64, spec.input_tokens, spec.output_tokens)).collect())
}

#[test]
fn a_trace_reads_the_same_however_a_spreadsheet_saved_it() {
    let clean = format!("{HEADER}2023-11-16 23:59:58.5000000,1200,44\n2023-11-17 00:00:01.2500000,396,109\n");
    let utf16: Vec<u8> =
        format!("\u{feff}{}", clean.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        &clean,
        &format!("\u{feff}{}\r\n,,\r\n", clean.replace('\n', "\r\n")),
        "Traffic, November\n\nTimestamp;Context tokens;Generated tokens\n16.11.2023 23:59:58,5;1.200;44\n17.11.2023 00:00:01,25;396,0;109\n",
        "sep=;\nGeneratedTokens;note;TIMESTAMP;ContextTokens\n109;\"a;b\";17/11/23 0:00:01,25;396\n44;;16/11/23 23:59:58,5;1 200\n",
        &format!("{HEADER}11/16/2023 11:59:58.5 PM,\"1,200\",44\n11/17/2023 12:00:01.25 AM,396,109\n"),
        &format!("{HEADER}\"Nov 16, 2023 23:59:58.5\",1200,44\n17-Nov-2023 00:00:01.25,396,109\n"),
        &format!("{HEADER}2023-11-17T00:59:58.5+01:00,1200,44\n2023-11-17T00:00:01.25Z,396,109\n"),
        &format!("{HEADER}45246.99998263889,1200,44\n45247.00001446759,396,109\n"),
        "time,prompt_tokens,completion_tokens\n0,1.2E+03,44.0\n2.75,3.96e2,109\n",
        &format!("{HEADER}1700179198500,1200,44\n1700179201250,396,109\n"),
        "{\"timestamp\": 10, \"input_length\": 1200, \"output_length\": 44}\n\n{\"timestamp\": 2760, \"input_length\": 396, \"output_length\": 109}",
    ];
    for variant in variants.map(str::as_bytes).into_iter().chain([&utf16[..]]) {
        assert_eq!(
            requests(variant),
            Ok(vec![(0, 1_200, 44), (2_750, 396, 109)]),
            "{}",
            String::from_utf8_lossy(variant)
        );
    }
}

#[test]
fn a_trace_that_has_lost_something_is_refused_with_the_cause() {
    for (rows, cause) in [
        ("", "no requests"),
        ("01/02/2023 10:00:01,1,1\n02/02/2023 10:00:01,1,1\n", "the day or the month first"),
        ("13/02/2023 10:00:01,1,1\n02/13/2023 10:00:01,1,1\n", "some of its dates"),
        (&"11/16/2023 18:15,1,1\n".repeat(30), "lost their seconds"),
        ("15:46.7,1,1\n", "line 2: \"15:46.7\" is not a date"),
        ("0,1,1\n\n1,1,200,44\n", "line 4 has more cells"),
        ("0,1.5,1\n", "line 2: \"1.5\" is not a number of tokens"),
        ("0,-1,1\n", "\"-1\" is not a number of tokens"),
        ("0,1\n", "\"\" is not a number of tokens"),
        ("0,1,1\n99999999,1,1\n", "more than a year"),
    ] {
        let error = requests(format!("{HEADER}{rows}")).unwrap_err();
        assert!(error.starts_with("FILE: ") && error.contains(cause), "{error}");
    }
    assert!(requests("a,b,c\n1,2,3\n").unwrap_err().contains("needs a header"));
    assert!(requests("{\"timestamp\": 0}").unwrap_err().contains("line 1: missing field `input_length`"));
}

#[test]
fn a_number_is_a_time_only_where_its_unit_is_plain() {
    let read = |[first, second]: [&str; 2]| requests(format!("{HEADER}{first},1,1\n{second},1,1\n"));
    assert_eq!(read(["1700160000000000", "1700160002500000"]), read(["0", "2.5"]));
    assert!(read(["1.70016E+12", "1.70016E+12"]).unwrap_err().contains("lost their seconds"));
    assert!(read(["45050.995", "45074.4"]).unwrap_err().contains("start them from 0"));
}

#[test]
fn demand_and_spot_files_take_the_same_variants() {
    for variant in
        ["start_seconds,share_of_peak\n0,0.365\n1200,1\n", "Load\nStart seconds;Share of peak\n1.200;100 %\n0;0,365\n"]
    {
        assert_eq!(from_file(variant, read_demand), Ok((vec![0.365, 1.0], 1_200.0)));
    }
    let uneven = from_file("start_seconds,share_of_peak\n0,1\n600,1\n1800,1\n", read_demand);
    assert!(uneven.unwrap_err().contains("line 4 starts 1200 s after"));
    assert_eq!(from_file(format!("{HEADER}0,1,1\n1,1,1\n2,1,1\n15,1,1\n"), read_demand), Ok((vec![1.5, 0.5], 10.0)));

    let clean = from_file("0,add,node1\n60000,remove,node1\n", read_spot).unwrap();
    assert_eq!((clean[1].at, clean[1].is_grant), (60.0, false));
    assert_eq!(from_file("Spot\r\nms;event;node\r\n0;Add;node1\r\n60.000;REMOVE;node1\r\n", read_spot), Ok(clean));
    assert!(
        from_file("0,add,a\n1,lose,a\n", read_spot).unwrap_err().contains("line 2: \"lose\" is not `add` or `remove`")
    );
}

#[test]
fn no_damage_to_a_trace_makes_its_reader_panic() {
    let clean = format!("{HEADER}16.11.2023 11:59:58.5 pm,\"1,200\",44\n2023-11-17T00:00:01Z,396,109\n");
    let (mut random, letters) = (fastrand::Rng::with_seed(1), "0919:.,;/-\"\n e%é".chars().collect::<Vec<_>>());
    let outcomes = (0..3_000).map(|_| {
        let mut text: Vec<char> = clean.chars().collect();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(HEADER.len()..text.len());
            text.splice(
                at..at + random.usize(..2),
                std::iter::repeat_n(letters[random.usize(..letters.len())], random.usize(..4)),
            );
        }
        requests(String::from_iter(text)).is_ok()
    });
    assert!((100..2_900).contains(&outcomes.filter(|is_read| *is_read).count()));
}

#[test]
fn a_spot_trace_cannot_remove_a_node_that_it_never_added() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "0,add,a\n5,remove,a\n9,remove,b\n").unwrap();
    assert!(
        format!("{:#}", aloft_capacity::traffic::read_spot(file.path()).unwrap_err()).contains("line 3 removes \"b\"")
    );
}
