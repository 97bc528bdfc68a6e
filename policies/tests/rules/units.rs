use std::time::Duration;

use levee_policies::settings::{Memory, Mode};
use levee_policies::units::{Amount, Bytes, Factor, Millicores, Name, Percent, Span};
use proptest::prelude::*;

use crate::fixtures::seeded;

#[test]
fn usual_spellings_of_a_size_agree() {
    for text in ["512Mi", "512 MiB", "512mib", "512M", "512m", " 512 MIB ", "0.5GiB", "524288Ki"] {
        assert_eq!(text.parse(), Ok(Bytes::mib(512)), "{text}");
    }
    assert_eq!("512 MB".parse(), Ok(Bytes(512_000_000)));
}

#[test]
fn a_size_needs_a_unit_and_must_make_sense() {
    assert!("512".parse::<Bytes>().unwrap_err().contains("has no unit"));
    for text in ["", "-1MiB", "MiB", "1,5 GiB", "5 apples", "99999999999 EiB"] {
        assert!(text.parse::<Bytes>().is_err(), "{text}");
    }
}

#[test]
fn shares_durations_and_modes_are_read_in_any_case() {
    assert_eq!("12.5 %".parse(), Ok(Amount::<Bytes>::Share(Percent(12.5))));
    for text in ["101%", "-1%", "NaN%", "5"] {
        assert!(text.parse::<Percent>().is_err(), "{text}");
    }
    for text in ["90s", "1m 30s", "1M30S", "90 seconds", "1.5m"] {
        assert_eq!(text.parse(), Ok(Span(Duration::from_secs(90))), "{text}");
    }
    assert!("90".parse::<Span>().is_err());
    assert_eq!("Observe".parse(), Ok(Mode::Observe));
}

#[test]
fn usual_spellings_of_cpu_and_of_a_factor_agree() {
    for text in ["1.5", "1500m", "1.5 cores", " 1.5 vCores", "1500 millicores", "1.5CPU"] {
        assert_eq!(text.parse(), Ok(Millicores(1500)), "{text}");
    }
    for text in ["1.5", "1.5x", "150 %"] {
        assert_eq!(text.parse(), Ok(Factor(1.5)), "{text}");
    }
    for text in ["", "-1", "NaN", "inf", "2 GiB"] {
        assert!(text.parse::<Millicores>().is_err() && text.parse::<Factor>().is_err(), "{text}");
    }
}

#[test]
fn the_default_reserve_is_five_percent_with_a_floor() {
    let memory = Memory::default();
    assert_eq!(memory.node_reserve(Bytes::mib(2048)), Bytes::mib(256));
    assert_eq!(memory.node_reserve(Bytes::mib(20_000)), Bytes::mib(1000));
    assert_eq!(memory.shared_reserve(Bytes::mib(300)), Bytes::mib(100));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_printed_size_reads_back_to_within_its_rounding(count in 1..1_u64 << 50) {
        let Bytes(read) = Bytes(count).to_string().parse().unwrap();
        prop_assert!(read.abs_diff(count) <= count / 19);
    }

    #[test]
    fn a_quantity_reads_the_same_in_any_case_and_with_any_spaces(
        count in 1..100_u64,
        [before, gap, after] in [" {0,2}", " {0,2}", " {0,2}"],
        is_upper in any::<bool>(),
    ) {
        let typed = |unit: &str| {
            let text = format!("{before}{count}{gap}{unit}{after}");
            if is_upper { text.to_uppercase() } else { text }
        };
        for unit in ["mi", "mib", "m"] {
            prop_assert_eq!(typed(unit).parse(), Ok(Amount::Size(Bytes::mib(count))));
        }
        for unit in ["s", "sec", "seconds"] {
            prop_assert_eq!(typed(unit).parse(), Ok(Span::secs(count)));
        }
        prop_assert_eq!(typed("%").parse(), Ok(Amount::<Bytes>::Share(Percent(count as f64))));
        prop_assert_eq!(typed("m").parse(), Ok(Millicores(count)));
        prop_assert_eq!(typed("x").parse(), Ok(Factor(count as f64)));
    }

    #[test]
    fn any_text_is_a_sound_quantity_or_is_quoted_in_the_error(
        text in r"[-+ ]?[0-9.e]{0,24} ?(%|x|[kmgte]i?b?|[mun]?s|cores|inf|nan|\PC{0,3})",
    ) {
        let errors = [
            text.parse::<Bytes>().err(),
            text.parse::<Span>().err(),
            text.parse::<Millicores>().err(),
            text.parse::<Mode>().err(),
            text.parse().map(|Percent(it)| assert!((0.0..=100.0).contains(&it))).err(),
            text.parse().map(|Factor(it)| assert!(it.is_finite() && it > 0.0)).err(),
        ];
        let quoted = format!("{text:?}");
        prop_assert!(errors.iter().flatten().all(|error| error.contains(&quoted)));
    }

    #[test]
    fn a_name_is_safe_to_print_and_stays_the_same(text in any::<Vec<char>>()) {
        let name = Name::new(&String::from_iter(text));
        prop_assert!(!name.as_str().contains(char::is_control));
        prop_assert_eq!(Name::new(name.as_str()), name);
    }
}

#[test]
fn a_date_is_read_in_any_spelling_that_has_only_one_meaning() {
    let read = |text: &str| {
        text.parse::<levee_policies::units::WrittenTime>().map(|it| it.start().to_string())
    };
    for text in [
        "2027/06/12 19:00",
        "12 Jun 2027 19:00",
        "June 12, 2027 7:00 PM",
        "2027-06-12T19:00:00",
        "12-JUN-2027 19:00",
    ] {
        assert_eq!(read(text).as_deref(), Ok("2027-06-12T19:00:00"), "{text}");
    }
    assert_eq!(read("25/06/2027"), read("06/25/2027"));
    assert!(read("12/06/2027 19:00").unwrap_err().contains("could mean 2027-06-12 or 2027-12-06"));
    assert!(read("12/06/27").is_err() && read("2027-06-12 19:00+02:00").is_err());
}
