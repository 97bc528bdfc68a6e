# `cargo xtask package` defines levee_version, and levee_tree, which holds the files as installed.
# They are stripped already, and may be for another architecture.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio

Name: levee
Version: %{levee_version}
Release: 1
Summary: Guard for online services that share a host with batch work
License: MIT OR Apache-2.0
Requires: /usr/bin/kill

%description
Levee stops a runaway batch job inside the kernel, at a reserve of memory,
and throttles batch work that takes a service's CPU, disk or page cache.
It touches only work that is declared offline: by default, the units in
offline.slice.

%install
mkdir -p %{buildroot}
cp -a %{levee_tree}/etc %{levee_tree}/usr %{buildroot}
rm -r %{buildroot}/usr/share/levee

%files
%defattr(-,root,root)
%dir /etc/levee
%config(noreplace) /etc/levee/levee.toml
/usr/bin/levee
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/*
/usr/share/fish/*/*
/usr/share/zsh/*/*
%doc /usr/share/doc/levee
%doc /usr/share/man/man1/*

%post
# An operator's `systemctl disable` or `stop` lasts through upgrades.
action=try-restart
if [ "$1" = 1 ]; then
    systemctl --quiet enable levee.service || true
    action=restart
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl "$action" levee.service ||
        echo "Levee has not started: see 'levee doctor' and 'journalctl -u levee'" >&2
fi

%preun
if [ "$1" = 0 ]; then
    # Not offline.slice, which would end the jobs in it.
    systemctl --quiet disable --now levee.service || true
    # Taints and a YARN node's size outlast a stop.
    if [ -d /var/lib/levee ]; then
        levee reset --all || echo "Levee could not undo all that it had changed" >&2
    fi
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
