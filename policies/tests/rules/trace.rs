use jiff::Timestamp;
use levee_policies::capacity::trace::{Options, read};

/// Two days from 2 March 2026, in which every date could also be read with its day and month swapped.
fn rows() -> impl Iterator<Item = (Timestamp, f64)> {
    let time = |row: i64| Timestamp::from_second(1_772_409_600 + row * 300).unwrap_or_default();
    (0..600).map(move |row| (time(row), 1000.25 + (row % 37) as f64 * 10.5))
}

fn file(head: &str, row: impl Fn(Timestamp, f64) -> String) -> String {
    head.to_owned() + &String::from_iter(rows().map(|(time, value)| row(time, value) + "\n"))
}

#[test]
fn a_file_gives_the_same_series_however_it_was_exported() {
    let plain = file("ts,value\n", |time, value| format!("{},{value}", time.as_second()));
    let comma = |value: f64| value.to_string().replace('.', ",");
    let dated = |form: &str| {
        file("Time,value\n", |time, value| format!("\"{}\",{value}", time.strftime(form)))
    };
    let reversed = String::from_iter(
        plain.lines().skip(1).collect::<Vec<_>>().iter().rev().map(|it| format!("{it}\n")),
    );
    let mut shuffled = Vec::from_iter(plain.lines().skip(1));
    shuffled
        .sort_by_key(|row| String::from_iter(row.chars().take(10)).parse::<u64>().unwrap() % 997);
    let variants = [
        format!("ts,value\n{}", shuffled.join("\n")),
        format!("\u{feff}{}\r\n\r\n", plain.replace('\n', "\r\n")),
        plain.replace(',', "\t"),
        plain.replace("ts,value\n", ""),
        format!("CPU of web-1, exported 2026-03-05\n\n{plain}"),
        format!("2026 usage report\n{plain}"),
        reversed,
        file("sep=;\n\"Time\";\"value\"\n", |time, value| {
            format!("{};{}", time.strftime("%d.%m.%Y %H:%M"), comma(value))
        }),
        file("TIME,VALUE\n", |time, value| {
            format!("{},\"{}\"", time.as_millisecond(), comma(value))
        }),
        file("time,value\n", |time, value| format!("{time},\"1,{}\"", &value.to_string()[1..])),
        file("host,date,clock,value\n", |time, value| {
            format!("web-1,{},{value}%", time.strftime("%Y/%m/%d,%H:%M"))
        }),
        file("Date;value;\n", |time, value| {
            format!("{};{value};", comma(time.as_second() as f64 / 86_400.0 + 25_569.0))
        }),
        dated("%m/%d/%Y %I:%M:%S %p"),
        dated("%d/%m/%Y %H:%M"),
        dated("%d %b %Y %H:%M"),
        dated("%B %d, %Y %H:%M"),
        dated("%Y-%m-%d %H:%M:%S UTC"),
        dated("%a, %d %b %Y %H:%M:%S +0000"),
    ];
    let expected = Vec::from_iter(rows().map(|(_, value)| Some(value)));
    for text in [plain].iter().chain(&variants) {
        let start = text.get(..120).unwrap();
        let trace = read(text, &Options::default()).unwrap_or_else(|why| panic!("{why}:\n{start}"));
        assert!(
            trace.has_times && trace.series.len() == 1 && trace.series[0].peaks == expected,
            "{start}"
        );
        assert_eq!(trace.series[0].start, rows().next().unwrap().0, "{start}");
    }
}

#[test]
fn finer_rows_give_their_peak_and_missing_ones_a_gap() {
    let text = "ts,cpu,memory\n1772409600,1,1 GiB\n1772409660,5,NaN\n1772409720,2,\n1772410500,3,512 MiB\n";
    let trace = read(text, &Options::default()).unwrap();
    assert_eq!(trace.series[0].peaks, [Some(5.0), None, None, Some(3.0)]);
    assert_eq!(trace.series[1].peaks, [Some(2_f64.powi(30)), None, None, Some(2_f64.powi(29))]);

    let with_units = text.replacen('\n', "\n[s],%,\n", 1);
    assert_eq!(read(&with_units, &Options::default()).unwrap().series, trace.series);

    let untimed = read("a,b\n1,2\n3,4\n", &Options { column: Some("B"), step: None }).unwrap();
    assert!(!untimed.has_times && untimed.series[0].peaks == [Some(2.0), Some(4.0)]);
}

#[test]
fn a_file_that_cannot_be_read_for_certain_is_refused_with_the_cause() {
    let plain = file("ts,value\n", |time, value| format!("{},{value}", time.as_second()));
    for (text, cause) in [
        (String::new(), "no rows"),
        (plain.replace('.', ","), "decimal comma"),
        (plain.replacen("1010.75", "high", 1), "line 3: \"high\""),
        (plain.replacen("1000.25", "high", 1), "line 2: \"high\""),
        (format!("{plain}Total,5\n"), "line 602: \"Total\""),
        (
            file("when,value\n", |time, value| {
                format!("{},{value}", time.strftime("%d/%m/%y %H:%M"))
            }),
            "four digits",
        ),
        (
            file("ts,host,value\n", |time, _| format!("{0},a,1\n{0},b,2", time.as_second())),
            "same time",
        ),
        ("ts,value\n1772409600,999\n1772409900,\"1,024\"\n".into(), "decimals or thousands"),
        ("ts,value\n1772409600,1\n4072409900,2\n".into(), "800 days"),
    ] {
        let error = read(&text, &Options::default()).unwrap_err();
        assert!(error.contains(cause), "{cause}: {error}");
    }
}
