use levee_policies::capacity::Plan;

fn plan(text: &str) -> Result<Plan, String> {
    toml::from_str(&format!("cpu = 1\n{}", text.replace("; ", "\n"))).map_err(|it| it.to_string())
}

/// `+` before a time at which the plan must be in force, and `-` before one at which it must not.
#[track_caller]
fn check(text: &str, times: &str) -> Result<(), Box<dyn std::error::Error>> {
    let plan = plan(text)?;
    for (sign, time) in times.split_whitespace().map(|it| it.split_at(1)) {
        assert_eq!(plan.is_in_force(time.parse()?), sign == "+", "{time}");
    }
    Ok(())
}

#[test]
fn a_window_across_midnight_belongs_to_the_day_that_it_begins() {
    // 25 December 2026 is a Friday.
    check(
        "time_zone = 'Asia/Shanghai'; days = ['Fri']; from = '22:00'; until = '2:00'; lead = '0s'",
        "-2026-12-25T01:00+08 -2026-12-25T21:59+08 +2026-12-25T22:00+08 +2026-12-26T01:59+08 \
         -2026-12-26T02:00+08 -2026-12-26T23:00+08",
    )
    .unwrap();
}

#[test]
fn the_lead_reaches_back_over_midnight_and_a_range_of_days_over_the_weekend() {
    check(
        "time_zone = 'utc'; days = ['saturday-MON']; from = '00:10'; until = '24:00'",
        "-2026-12-25T23:39Z +2026-12-25T23:40Z +2026-12-28T23:59Z -2026-12-29T00:00Z",
    )
    .unwrap();
}

#[test]
fn a_window_follows_the_clocks_through_daylight_saving() {
    let nightly = |window| format!("time_zone = 'Europe/Berlin'; lead = '0s'; {window}");
    check(
        &nightly("from = '22:00'; until = '06:00'"),
        "+2026-03-28T21:00Z +2026-03-29T03:59Z -2026-03-29T04:00Z +2026-03-29T20:00Z \
         +2026-10-24T20:00Z +2026-10-25T04:59Z -2026-10-25T05:00Z -2026-10-25T20:59Z",
    )
    .unwrap();
    // In March these times do not exist, and in October they come twice.
    check(
        &nightly("from = '02:15'; until = '02:45'"),
        "+2026-03-29T01:00Z -2026-03-29T01:45Z \
         -2026-10-25T00:14Z +2026-10-25T00:15Z +2026-10-25T01:44Z -2026-10-25T01:45Z",
    )
    .unwrap();
}

#[test]
fn an_event_runs_between_two_dates_and_a_bare_date_is_the_whole_day() {
    check(
        "time_zone = 'America/New_York'; from = '2026-12-31 20:00'; until = '2027-01-01'; lead = '2h'",
        "-2026-12-31T17:59-05 +2026-12-31T18:00-05 +2027-01-01T23:59-05 -2027-01-02T00:00-05 \
         -2027-12-31T21:00-05",
    )
    .unwrap();
}

#[test]
fn a_plan_that_makes_no_sense_says_why() {
    for (text, why) in [
        ("from = '08:00'", "time_zone"),
        ("time_zone = 'Mars/Base'", "not a time zone"),
        ("time_zone = 'UTC'; days = ['t']", "not a day"),
        ("time_zone = 'UTC'; days = []", "is empty"),
        ("time_zone = 'UTC'; from = '25:00'", "HH:MM"),
        ("time_zone = 'UTC'; from = '2026-01-01T08:00:00+02:00'", "HH:MM"),
        ("time_zone = 'UTC'; from = '2026-01-02'; until = '08:00'", "both be times"),
        ("time_zone = 'UTC'; from = '2026-01-02'; until = '2026-01-01'", "must come after"),
    ] {
        assert!(plan(text).unwrap_err().contains(why), "{text}");
    }
}

proptest::proptest! {
    #![proptest_config(crate::fixtures::seeded())]

    #[test]
    fn a_daily_window_holds_exactly_the_minutes_between_its_edges(
        from in 0..1440_u32, length in 1..1440_u32, now in 0..1440_u32,
    ) {
        let clock = |minute: u32| format!("{:02}:{:02}", minute / 60 % 24, minute % 60);
        let edges = format!("from = '{}'; until = '{}'", clock(from), clock(from + length));
        let sign = if (now + 1440 - from) % 1440 < length { '+' } else { '-' };
        let time = format!("{sign}2026-06-10T{}Z", clock(now));
        check(&format!("time_zone = 'UTC'; lead = '0s'; {edges}"), &time).unwrap();
    }

    #[test]
    fn any_edge_and_any_day_make_a_plan_or_an_error(
        edge in "[0-9]{1,5}(-[0-9]{1,2}){0,2}[ T]?([0-9]{1,2}:[0-9]{1,2})?[Z+é]?",
        day in "(mon|Sunday|é|)(-(fri|x|)){0,2}",
    ) {
        for field in [format!("from = '{edge}'; until = '{edge}'"), format!("days = ['{day}']")] {
            match plan(&format!("time_zone = 'UTC'; {field}")) {
                Ok(plan) => drop(plan.is_in_force("2026-06-10T00:00Z".parse().unwrap())),
                Err(error) => assert!(!error.is_empty()),
            }
        }
    }
}
