#!/usr/bin/perl
# Every command that the test answers is a link to this. It hands its arguments to the test, which keeps the state.
# It loads no module, since it starts thousands of times.
my $name = $0 =~ s{.*/}{}r;
local $/;
my $passes_input = $name eq 'ssh' || $name eq 'sh' || ($name eq 'pct' && $ARGV[0] eq 'exec');
my $input = $passes_input && !-t STDIN ? <STDIN> // '' : '';
my ($unix, $stream, $writing) = (1, 1, 1);
socket(my $test, $unix, $stream, 0) or die "socket: $!\n";
connect($test, pack('S Z108', $unix, '/run/commands.sock')) or die "the test has gone: $!\n";
select($test);
$| = 1;
print pack('(N/a*)*', $input, $name, @ARGV);
shutdown($test, $writing);
my ($status, $out, $error) = unpack('(N/a*)*', <$test>);
print STDOUT $out;
print STDERR $error;
exit($status // 99);
