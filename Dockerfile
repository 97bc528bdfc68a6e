# `cargo xtask package` makes an image of the same agent without Docker.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask build

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends libelf1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/levee /usr/bin/levee
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/levee/
ENTRYPOINT ["/usr/bin/levee"]
