use levee::model::rates::Signal;
use levee::top::View;
use levee_policies::units::Name;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;

use crate::status;

/// A second after the sample, in which `web` has waited a quarter of the time behind `batch/encode`.
fn view() -> View {
    let (mut view, mut later) = (View::new(status(), Signal::Blame), status());
    let snapshot = std::sync::Arc::make_mut(&mut later.snapshot);
    snapshot.at.0 += 1_000_000_000;
    let encode = snapshot
        .workloads
        .iter_mut()
        .find(|it| it.workload.name.as_str() == "batch/encode")
        .unwrap();
    encode.workload.name = Name::new(&format!("{}\x1b[2J/encode", "長".repeat(60)));
    let blocker = Some(encode.workload.id);
    let web = &mut snapshot
        .workloads
        .iter_mut()
        .find(|it| it.workload.offline.is_none())
        .unwrap()
        .signals;
    (*web.waited_behind_offline_seconds.as_mut().unwrap(), web.blocker) =
        (web.waited_behind_offline_seconds.unwrap() + 0.25, blocker);
    view.update(Ok(later));
    view
}

fn screen(view: &View, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| view.draw(frame)).unwrap();
    terminal.backend().to_string()
}

#[test]
fn every_part_fits_in_80_by_24_and_a_long_name_keeps_its_end() {
    let screen = screen(&view(), 80, 24);

    for part in ["3 s left", "Taints none", "OOM", "25% web waits behind …", "throttle limited"] {
        assert!(screen.contains(part), "{part}\n{screen}");
    }
    assert!(screen.matches("/encode").count() >= 2 && !screen.contains('\x1b'), "{screen}");
    assert!(
        screen
            .lines()
            .skip_while(|it| !it.contains("WORKLOAD"))
            .nth(1)
            .unwrap()
            .starts_with("\"web ")
    );
}

#[test]
fn a_tiny_terminal_still_shows_the_state() {
    let view = view();
    assert!(screen(&view, 1, 1).lines().count() == 1 && screen(&view, 30, 12).contains("Levee"));
}

#[test]
fn a_view_that_was_scrolled_down_still_has_rows_when_jobs_end() {
    let (mut view, mut later) = (view(), status());
    assert!(view.press(KeyCode::PageDown.into()).is_continue());
    let snapshot = std::sync::Arc::make_mut(&mut later.snapshot);
    snapshot.at.0 += 2_000_000_000;
    snapshot.workloads.retain(|it| it.workload.name.as_str() == "web");

    view.update(Ok(later));

    let screen = screen(&view, 80, 24);
    assert!(screen.lines().any(|it| it.starts_with("\"web ")), "{screen}");
}

#[test]
fn figures_fit_their_columns() {
    let shown = [
        (Signal::Memory, 1023.0 * 1048576.0),
        (Signal::Disk, 5e15),
        (Signal::Wait, 12.0),
        (Signal::Latency, 0.25),
    ];
    assert_eq!(
        shown.map(|(signal, value)| signal.show(value)),
        ["1.0G", "4547T", "1200%", "250ms"]
    );
}
