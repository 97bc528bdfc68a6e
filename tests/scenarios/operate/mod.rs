//! A new user's path, under real systemd: packages, alerts and the live view.

mod alerts;
mod install;
mod top;
