Name:           softhca
Version:        0.1.0
Release:        1%{?dist}
Summary:        Software RDMA adapter for unmodified programs
License:        MIT
Source0:        softhca-%{version}.tar.gz

BuildRequires:  gcc
BuildRequires:  meson >= 0.56.0
BuildRequires:  pkgconfig(jansson)
BuildRequires:  pkgconfig(libdeflate)
BuildRequires:  pkgconfig(libibverbs)
BuildRequires:  pkgconfig(librdmacm)

# The library is preloaded from a private directory, and nothing links to it.
%global __provides_exclude_from ^%{_libdir}/softhca/

%description
softhca lets libibverbs and librdmacm programs run as an ordinary user on a
machine with no RDMA hardware and no RDMA support in its kernel.

%prep
%setup -q

%build
meson setup build --prefix=%{_prefix} --libdir=%{_libdir} --libexecdir=%{_libexecdir} -Dtests=false
meson compile -C build

%install
DESTDIR=%{buildroot} meson install -C build

# Or every program would complain of the missing library.
%preun
if [ "$1" = 0 ] && grep -qs '^%{_libdir}/softhca/' /etc/ld.so.preload; then
    %{_bindir}/softhca disable
fi

%files
%license LICENSE
%doc README.md CHANGELOG.md docs/*.md docs/*.svg
%{_bindir}/softhca
%{_libdir}/softhca/
%{_libexecdir}/softhca/
%{_mandir}/man1/softhca.1*
%{_datadir}/bash-completion/completions/softhca
%{_datadir}/zsh/site-functions/_softhca
