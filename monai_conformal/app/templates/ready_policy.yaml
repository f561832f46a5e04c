# The policy says what is guaranteed, and for which groups. Give this file to both `infer` and `calibrate`.
# This policy was written for this bundle. Change the rates and groups to suit your site:
$keys

$policy
